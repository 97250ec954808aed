"""`proteus generate` and `proteus export`, and the exported model in other people's tools."""

import json
import os
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

import proteus.contract
from proteus.export import export
from tests.helpers import ROOT, documents, python, random_ids, snapshot, write_jsonl

PROMPT = "def main(a, b): ${x} it's café"


@pytest.fixture(scope="module")
def exported(finished_run, tmp_path_factory):
    return export(finished_run, tmp_path_factory.mktemp("export") / "a")


def greedy(run, prompt, count):
    model, tokenizer = proteus.load(run)
    ids = torch.tensor([list(prompt.encode())])
    for _ in range(count):
        ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)
    return tokenizer.decode(ids[0], skip_special_tokens=True)


def test_generate(finished_run, exported, proteus_command):
    def generate(*options, run=finished_run):
        arguments = ("generate", f"run={run}", f"prompt={PROMPT}", "max_new_tokens=30")
        return proteus_command(*arguments, *options).out

    expected = greedy(finished_run, PROMPT, 30) + "\n"
    assert generate() == generate(run=exported) == expected
    assert generate("temperature=0") == generate("top_k=1") == expected
    sampled = generate("temperature=2")
    assert sampled == generate("temperature=2") != generate("temperature=2", "seed=1")


def test_generate_takes_beams_and_a_stretched_horizon(finished_run, tmp_path, proteus_command):
    """With large random weights, so that either option changes the text."""
    model, tokenizer = proteus.load(finished_run)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.add_(0.3 * torch.randn_like(parameter))
    model.save_pretrained(folder := shutil.copytree(finished_run / "model", tmp_path / "model"))

    def expected(**options):
        tokens = model.generate(**tokenizer(PROMPT, return_tensors="pt"), **options, max_length=90)
        return tokenizer.decode(tokens[0], skip_special_tokens=True) + "\n"

    keys = (f"run={folder}", f"prompt={PROMPT}", f"max_new_tokens={90 - len(PROMPT.encode())}")
    plain = expected()
    assert proteus_command("generate", *keys, "num_beams=3").out == expected(num_beams=3) != plain
    model.stretch_horizon(4096)
    assert proteus_command("generate", *keys, "schedule.horizon=4096").out == expected() != plain


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-1000])


def without_a_tensor(path):
    save_file(dict(list(load_file(path).items())[1:]), path)


def from_the_future(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))


@pytest.mark.parametrize("verb", ["generate", "export"])
@pytest.mark.parametrize(
    ("damage", "file", "message"),
    [
        (cut_off, "model/model.safetensors", "model.safetensors is missing, truncated or damaged"),
        (os.remove, "model/model.safetensors", "model.safetensors is missing"),
        (without_a_tensor, "model/model.safetensors", "do not fit its config.json"),
        (cut_off, "model/config.json", "config.json cannot be read"),
        (from_the_future, "model/config.json", "Upgrade proteus-mone"),
        (cut_off, "model/tokenizer.json", "tokenizer in"),
        (shutil.rmtree, "model", "has no final model.\nIf it is still training, wait."),
        (shutil.rmtree, "", "does not exist"),
    ],
)
def test_a_damaged_run_exits_2(
    verb, damage, file, message, finished_run, tmp_path, proteus_command
):
    run = shutil.copytree(finished_run, tmp_path / "run")
    damage(run / file)
    other = "prompt=a" if verb == "generate" else f"out={tmp_path / 'out'}"
    assert message in proteus_command(verb, f"run={run}", other, status=2).err
    assert not (tmp_path / "out").exists()


def test_other_bad_input_exits_2(finished_run, exported, tmp_path, proteus_command):
    run, before = f"run={finished_run}", snapshot(exported)
    for arguments, message in [
        (("generate", run, "prompt="), "The prompt is empty"),
        (("generate", "prompt=a"), "No run is given"),
        (("generate", f"run={tmp_path}", "prompt=a"), "neither a run nor an export"),
        (("generate", run, "prompt=a", "top_p=2"), "top_p=2"),
        (("generate", run, "prompt=a", "device=abacus"), "device=abacus"),
        (("export", run), "No out is given"),
        (("export", run, f"out={exported}"), "is not an empty folder"),
    ]:
        assert message in proteus_command(*arguments, status=2).err
    assert snapshot(exported) == before


def test_the_card_reports_the_run_and_no_local_path(finished_run, exported):
    card = (exported / "README.md").read_text()
    last = json.loads((finished_run / "metrics.jsonl").read_text().splitlines()[-1])
    assert f"{last['val/loss']:.4f}" in card and "4 blocks" in card
    for file in exported.iterdir():
        assert str(finished_run.parents[1]).encode() not in file.read_bytes()


OUTSIDE = """
import sys, torch
{first}
from transformers import AutoModelForCausalLM, pipeline
folder, ids, out, prompt = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(folder, **options)
model.save_pretrained("again")
model = AutoModelForCausalLM.from_pretrained("again", **options)
torch.save(model(torch.tensor([eval(ids)])).logits, out)
generate = pipeline("text-generation", folder, device="cpu", **options)
results = generate([prompt, "A"], max_new_tokens=12, do_sample=False, batch_size=2)
print(ascii([result[0]["generated_text"] for result in results]))
"""


@pytest.mark.parametrize(
    "first", ["import proteus; options = {}", "options = {'trust_remote_code': True}"]
)
def test_an_export_in_a_new_process(first, finished_run, exported, tmp_path):
    ids, out = random_ids(1, 70), tmp_path / "logits.pt"
    program = OUTSIDE.format(first=first)
    result = python("-c", program, exported, ids[0].tolist(), out, PROMPT, cwd=tmp_path, input="")
    assert [file.name for file in tmp_path.glob("again/*.py")] == ["modeling_proteus.py"]
    assert torch.equal(torch.load(out), proteus.load(finished_run)[0](ids).logits)
    assert result.stdout.strip() == ascii([greedy(exported, text, 12) for text in (PROMPT, "A")])


@pytest.mark.slow
def test_the_stock_lm_eval_command_scores_an_export(exported, tmp_path):
    texts = documents(3, seed=9, words=4)
    task = {
        "task": "ours",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(write_jsonl(tmp_path / "a.jsonl", texts))}},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "byte_perplexity"}],
    }
    (tmp_path / "ours.yaml").write_text(yaml.safe_dump(task))
    python(
        *("-m", "lm_eval", "--model", "hf", "--device", "cpu", "--batch_size", "2"),
        *("--model_args", f"pretrained={exported},trust_remote_code=True"),
        *("--tasks", "ours", "--include_path", tmp_path, "--output_path", tmp_path / "scores"),
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")},
    )
    (file,) = tmp_path.glob("scores/**/results*.json")
    model, tokenizer = proteus.load(exported)
    rows = [torch.tensor([[tokenizer.eos_token_id, *text.encode()]]) for text in texts]
    loss = sum(model.score(row[:, :-1], row[:, 1:]).loss for row in rows)
    expected = (loss / len("".join(texts).encode())).exp().item()
    actual = json.loads(file.read_text())["results"]["ours"]["byte_perplexity,none"]
    assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_the_worked_example_trains_generates_and_keeps_the_contract(micro, tmp_path):
    example = shutil.copytree(ROOT / "examples/gla", tmp_path / "it's, mine")
    run, own = tmp_path / "run", ("--config-dir", example)
    checks = python("-m", "proteus.contract", "gla.GLA", cwd=example).stdout.splitlines()
    assert len(checks) == len(proteus.contract.CHECKS)
    python("-m", "proteus", *micro, *own, "model=gla", "trainer.max_steps=60", f"out={run}")
    assert json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["val/loss"] < 1
    arguments = ("-m", "proteus", "generate", f"run={run}", "prompt=the memo", "max_new_tokens=2")
    assert python(*arguments, *own).stdout == "the memory\n"
    assert "--config-dir" in python(*arguments, status=2).stderr
