"""Every stored file and cache, cut short or partly zeroed, is rebuilt or refused.

Each case reads a sound folder, and then a copy with one damaged file. The second result must be
the first, or a `UserError`.
"""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import mone
import proteus
from common.base.checksums import add_checksums, load_checked
from common.data.vocabulary import trained_tokenizer
from common.errors import UserError
from common.report.runs import Run
from common.reproduce.manifest import exhibits_of
from common.runs.cards import origin_of
from common.runs.failures import read_failures
from common.tasks.building import build_source
from mone.paper import PAPER
from mone.training.init.calibrated.statistics import Statistics
from tests.helpers import FIXTURES, ROOT, composer, history, random_ids, weights
from tests.small_models import save_model, small_tokenizer


def damaged(content):
    size = len(content)
    quarter = max(1, size // 4)
    yield "cut in half", content[: size // 2]
    yield "cut near the end", content[: size - max(4, size // 50)]
    yield "cut after a line", content[: content.rfind(b"\n", 0, size // 2) + 1] or content[:1]
    yield "zeros at the end", content[:-quarter] + bytes(quarter)
    yield "zeros in the middle", content[:quarter] + bytes(quarter) + content[2 * quarter :]


def files_of(folder):
    return sorted(path for path in folder.rglob("[!.]*") if path.is_file() and path.stat().st_size)


def unnoticed(read, files):
    """Return each damage that changes what `read` returns."""
    expected, found = read(), []
    assert files
    for file in files:
        content = file.read_bytes()
        for how, changed in damaged(content):
            file.unlink()  # it may be mapped
            file.write_bytes(changed)
            with suppress(UserError):
                found += [f"{file.name}: {how}"] * (read() != expected)
        file.unlink()
        file.write_bytes(content)
    return found


def proteus_output(source):
    model, tokenizer = proteus.load(source)
    return model(random_ids(1, 9)).logits.tolist(), tokenizer("It was").input_ids


def reported(folder):
    run = Run(folder, "run")
    return run.keys, run.record, run.metrics


def test_a_proteus_run_and_its_export(finished_run, tmp_path, proteus_command):
    run, export = shutil.copytree(finished_run, tmp_path / "run"), tmp_path / "export"
    proteus_command("export", f"run={run}", f"out={export}")
    last = max(run.glob("checkpoints/*.ckpt"))
    own = [run / name for name in ("config.yaml", "run.json", "metrics.jsonl")]
    assert not unnoticed(lambda: reported(run), own)
    assert not unnoticed(lambda: proteus_output(last), [last, *own[:2]])
    assert not unnoticed(lambda: proteus_output(run), [run / "model/model.safetensors"])
    assert not unnoticed(lambda: proteus_output(export), files_of(export))


def test_a_mone_export_and_a_memory_file(mone_run, reader, tmp_path, mone_command):
    export, file = tmp_path / "export", tmp_path / "memory"
    mone_command("export", f"run={mone_run}", f"out={export}")
    reader.write("meteor 1234").save(file)

    def output():
        loaded = mone.load(export)
        tokens = torch.tensor([loaded.tokenizer.encode("meteor 1234 zebra")])
        return loaded.model.hidden_states(tokens, loaded.model.unwritten()).tolist()

    assert not unnoticed(output, files_of(export))
    assert not unnoticed(lambda: reader.load_memory(file).state[1].weights.tolist(), [file])


def test_the_files_of_a_reproduction(tmp_path):
    out = shutil.copytree(FIXTURES / "v1/reproduction", tmp_path / "out")
    files = [out / "failures.json", out / "reproduce.json"]
    assert not unnoticed(lambda: (read_failures(out), len(exhibits_of(PAPER, out))), files)
    results = out / "cost/measured/results.jsonl"
    # Whole rows that are lost show as missing, and are scored again.
    assert unnoticed(lambda: Run(results.parent, "").rows, [results]) == [
        "results.jsonl: cut after a line"
    ]


def test_a_cards_licence(tmp_path):
    card = shutil.copy(ROOT / "pretrained/smollm2-135m-squad/README.md", tmp_path / "README.md")
    card.write_text("---".join(card.read_text().split("---")[:2]) + "---\n")  # the header alone
    assert origin_of(tmp_path)["license"] == "cc-by-sa-4.0"
    assert not unnoticed(lambda: origin_of(tmp_path), [card])


def test_the_caches_of_tokens_and_vocabularies(corpus, tmp_path):
    def samples():
        keys = ["data=local", f"data.path={corpus}", f"data.cache_dir={tmp_path}"]
        keys += ["data.context=32", "data.validation_samples=4"]
        source = build_source(composer("proteus").load(keys).data)
        fingerprint = source.prepare(trained_tokenizer(source, 280), 8)
        both = [source.train_sample(0, 3), source.validation_sample(3)]
        return fingerprint, [sample.input_ids.tolist() for sample in both]

    samples()
    files = files_of(tmp_path)
    assert {"kept.bin", "shard.json"} < {file.name for file in files}
    assert not unnoticed(samples, files)


def test_damaged_samples_are_scored_again(finished_run, tmp_path, proteus_command):
    def scores():
        asked = (f"run={finished_run}", "eval=perplexity", "eval.samples=4", f"out={tmp_path}")
        proteus_command("eval", *asked)
        return [round(row["value"], 3) for row in Run(tmp_path, "").rows]

    scores()
    assert not unnoticed(scores, files_of(tmp_path / "samples"))


def zero_the_end(file):
    content = dict(damaged(file.read_bytes()))["zeros at the end"]
    file.unlink()
    file.write_bytes(content)


def test_a_damaged_final_model_is_written_again(finished_run, micro, tmp_path, proteus_command):
    run = shutil.copytree(finished_run, tmp_path / "run")
    zero_the_end(run / "model/model.safetensors")
    assert "is damaged" in proteus_command(*micro, "schedule.blocks=4", f"out={run}").err
    torch.testing.assert_close(weights(run), weights(finished_run), rtol=0, atol=0)
    assert history(run) == history(finished_run)


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    shape = {"hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 6}
    save_model(folder, small_tokenizer("byte_level", False), **shape)
    keys = "memory.rank=16 memory.alpha=16 init.samples=3 data.haystack=words"
    keys += " data.wording=bare data.max_new_tokens=16 data.batch_size=1 data.validation_samples=1"
    keys += " data.context=192 data.min_context=192 trainer.max_steps=2 trainer.accelerator=cpu"
    return "train", "recipe=calibrated", f"backbone.name={folder}", *keys.split()


def test_activations_and_calibrations_that_are_damaged_or_stale_are_computed_again(
    calibrated, tmp_path, mone_command, monkeypatch
):
    monkeypatch.setenv("PROTEUS_MONE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)

    def train(out, *keys, statistics=None):
        if statistics:  # as a run that was killed before its first step leaves them
            Path(out).mkdir()
            shutil.copy(statistics, f"{out}/calibration.safetensors")
        said = mone_command(*calibrated, "activation_cache_gb=1", *keys, f"out={out}").err
        return {key: x.tolist() for key, x in weights(Path(out)).items()}, "is damaged" in said

    sound, _ = train("sound")
    file = shutil.copy("sound/calibration.safetensors", Path("zeroed"))
    for each in (file, *files_of(Path("cache/activations"))):
        zero_the_end(each)
    assert train("damaged", statistics=file) == (sound, True)

    train("apart", "separate_questions=true")
    ours, stale = (load_file(f"{run}/calibration.safetensors") for run in ("sound", "apart"))
    assert not torch.equal(ours["2.pairs"], stale["2.pairs"])
    assert train("stale", statistics="apart/calibration.safetensors") == (sound, False)

    # Neither is reused for a backbone with the same weights and another config.
    edited = shutil.copytree(calibrated[2].partition("=")[2], Path("edited")) / "config.json"
    edited.write_text(json.dumps(json.loads(edited.read_text()) | {"rms_norm_eps": 0.1}))
    reused = train("reused", "backbone.name=edited", statistics="sound/calibration.safetensors")
    shutil.rmtree("cache/activations")
    assert reused == train("fresh", "backbone.name=edited") != (sound, False)


@pytest.mark.parametrize("name", ["calibration", "calibration-2"])
def test_a_stored_calibration_of_each_format_opens_unless_it_is_damaged(name, tmp_path):
    file = shutil.copy(FIXTURES / f"{name}.safetensors", tmp_path / "file")
    assert Statistics(file, "fixture").moments["2.size"].tolist() == [[12, 6], [6, 3]]
    file.write_bytes(file.read_bytes()[:-16] + bytes(16))
    assert Statistics(file, "fixture").done == {}


def test_weights_that_another_program_saved_need_no_checksum(finished_run, tmp_path):
    model = shutil.copytree(finished_run / "model", tmp_path / "model")
    doubled = {key: 2 * x for key, x in load_checked(model / "model.safetensors")[0].items()}
    save_file(doubled, model / "model.safetensors", {"format": "pt"})
    assert proteus_output(model) != proteus_output(finished_run)


def test_equal_weights_give_equal_files(tmp_path):
    file, contents = tmp_path / "model.safetensors", set()
    for _ in range(12):
        save_file({"é": torch.ones(3)}, file, {"format": "pt"})
        add_checksums(tmp_path)
        contents.add(file.read_bytes())
    assert len(contents) == 1 and load_checked(file)[1] == {"format": "pt"}
