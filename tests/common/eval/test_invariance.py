"""A score depends on the model's files, the data and the settings, and on nothing else."""

import json
import shutil
from functools import cache
from importlib import import_module
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file

from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.eval.bm25 import Bm25
from common.eval.command import cells_of
from common.eval.harness import commonsense
from common.eval.language_model import LanguageModel
from common.eval.method import Echo, InContext
from common.eval.perplexity import perplexity, position
from common.eval.retrieval import Retrieval
from common.runs.results import Results
from common.tasks.longbench import LongBench
from common.tasks.needles import RulerTask
from common.tasks.prompts import Prompts
from common.tasks.qa import Qa
from common.tasks.quotes import Quotes
from common.tasks.recall_qa import RecallQa
from common.tasks.task import Request
from mone.baselines import Adapted, KeyDiff
from mone.methods import FromMemory
from mone.model.backbone import attach, load_backbone
from mone.model.reader import Reader
from mone.schema.model import MemoryKeys
from tests.helpers import documents, write_jsonl
from tests.small_models import save_model, small_tokenizer

pytestmark = pytest.mark.usefixtures("short_answers")

CPU = torch.device("cpu")
FACTORS = {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
# The thresholds lie among the lengths of the prompts below.
ROPES = {
    "default": {"max_position_embeddings": 256},
    "dynamic": {"max_position_embeddings": 200, "rope_parameters": {"factor": 8.0}},
    "longrope": {
        "max_position_embeddings": 256,
        "rope_parameters": FACTORS | {"factor": 4.0, "original_max_position_embeddings": 55},
    },
}
NEEDLES = {"wording": "bare", "haystack": "words", "max_new_tokens": 4, "fwe_vocabulary": 8}


@pytest.fixture(scope="module")
def backbones(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbones")
    for kind, keys in ROPES.items():
        rope = keys.get("rope_parameters", {}) | {"rope_type": kind, "rope_theta": 100.0}
        tokenizer = small_tokenizer("byte_level", True)
        save_model(folder / kind, tokenizer, **keys | {"rope_parameters": rope})
    return folder


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    sentences = [" ".join(f"Shed {n} has {n * d} rakes." for n in range(40)) for d in range(1, 4)]
    return str(write_jsonl(tmp_path_factory.mktemp("text") / "a.jsonl", sentences + documents(2)))


@cache
def reader_of(folder, with_memory):
    torch.manual_seed(0)
    settings = MemoryKeys(segment=64, heads=2, rank=2, alpha=2, local_positions=False)
    model = attach(load_backbone(folder), settings, with_memory).eval()
    with torch.no_grad():
        for tensor in model.trained_tensors().values():
            tensor.add_(0.1 * torch.randn_like(tensor))
    tokenizer = Tokenizer.of_model(str(folder))
    return Reader(model, Prompts(tokenizer, False, tokenizer.start), "a fingerprint", str(folder))


def method_named(name, folder, encoder):
    if name in ("mone", "unwritten"):
        return FromMemory(reader_of(folder, True), name)
    if name == "controls":
        return FromMemory(reader_of(folder, True), "mone").with_controls()[0]
    if name in ("lora", "backbone"):
        return (Adapted if name == "lora" else InContext)(reader_of(folder, False), name)
    if name == "keydiff":
        return KeyDiff(reader_of(folder, False), name, bytes=2**13, factor=1, block=64)
    model = LanguageModel.from_hub(str(folder), CPU, chat=False)
    if name == "bm25":
        return Bm25(model, name, chunk=32, k=[2])
    if name == "rag":
        return Retrieval(model, name, str(encoder), None, None, None, chunk=32, k=[2])
    return (Echo if name == "echo" else InContext)(model, name)


def assert_same(ours, theirs):
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = list(ours.values()), list(theirs.values())
    if isinstance(ours, list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == (pytest.approx(theirs, rel=1e-4) if isinstance(ours, float) else theirs)


def assert_invariant(evaluation, method, **keys):
    """Alone, in a batch, and after a longer input."""
    model = method.reader.decoder.model
    for cell in cells_of(evaluation, method, Request(samples=3, stand_ins="always", **keys)):
        alone = []
        for index in range(3):
            with torch.no_grad():
                model(torch.ones(1, 1, dtype=torch.long))  # as if it had just been loaded
            alone += cell.score([index])
        with torch.no_grad():
            model(torch.ones(1, 1, dtype=torch.long), position_ids=torch.tensor([[9999]]))
        assert_same(cell.score([0, 1, 2]), alone)


@pytest.mark.parametrize(
    ("name", "rope"),
    [
        *product(["icl", "rag", "echo", "backbone", "controls", "lora"], ROPES),
        *product(["bm25", "keydiff"], ["default"]),
    ],
)
def test_an_answer_depends_on_no_other_example(name, rope, backbones, encoder, qa_file, text):
    method = method_named(name, backbones / rope, encoder)
    assert_invariant(Qa, method, data={"path": str(qa_file)})
    assert_invariant(Quotes, method, lengths=[300], data={"path": text})
    assert_invariant(
        RulerTask, method, tasks=["niah_multikey_1", "fwe"], lengths=[300], data=NEEDLES
    )
    assert_invariant(LongBench, method, tasks=["hotpotqa"], lengths=[500])
    assert_invariant(RecallQa, method, tasks=["swde"], lengths=[300])


def test_eviction_refuses_positions_that_depend_on_the_length(backbones):
    with pytest.raises(UserError, match="same rotary positions"):
        method_named("keydiff", backbones / "dynamic", None)


@pytest.mark.parametrize(
    ("name", "rope"),
    [*(("icl", rope) for rope in ROPES), ("unwritten", "dynamic"), ("backbone", "longrope")],
)
def test_a_likelihood_depends_on_no_other_example(name, rope, backbones, text):
    method = method_named(name, backbones / rope, None)
    assert_invariant(commonsense, method, tasks=["arc_easy", "wikitext"], lengths=[256])
    for evaluation in (perplexity, position):
        assert_invariant(evaluation, method, lengths=[256], data={"path": text})


@pytest.mark.parametrize(
    ("program", "arguments"),
    [
        ("proteus", "eval=commonsense eval.tasks=lambada_openai eval.stand_ins=always"),
        ("proteus", "eval=perplexity"),
        ("mone", "eval=commonsense eval.tasks=piqa +eval.stand_ins=always method=icl"),
    ],
)
def test_a_callers_autocast_changes_no_score(
    program, arguments, finished_run, mone_run, tmp_path, proteus_command, mone_command
):
    command, run = (
        (mone_command, mone_run) if program == "mone" else (proteus_command, finished_run)
    )
    asked = ("eval", f"run={run}", *arguments.split(), "eval.samples=2", "device=cpu")
    command(*asked, f"out={tmp_path / 'plain'}")
    with torch.autocast("cpu", torch.bfloat16):
        command(*asked, f"out={tmp_path / 'cast'}")
    plain, cast = Results(tmp_path / "plain"), Results(tmp_path / "cast")
    assert plain.rows() == cast.rows()
    assert plain.samples(plain.rows()[0]) == cast.samples(cast.rows()[0])


def test_in_mixed_precision_a_likelihood_is_summed_in_float32(backbones):
    method = method_named("icl", backbones / "default", None)
    request = Request(tasks=["hellaswag"], samples=3, stand_ins="always")
    with torch.autocast("cpu", torch.bfloat16):
        (cell,) = cells_of(commonsense, method, request)
        found = torch.tensor([sample["log_likelihoods"] for (sample,) in cell.score([0, 1, 2])])
    (exact,) = cells_of(commonsense, method, request)
    expected = torch.tensor([sample["log_likelihoods"] for (sample,) in exact.score([0, 1, 2])])
    assert cell.settings == exact.settings | {"precision": "bf16-mixed"}
    assert (found != found.bfloat16().float()).all()
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0)


def edit_json(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_one_weight(path):
    """One number, in a place that a sample of every second one would miss."""
    weights = load_file(path)
    max(weights.values(), key=torch.numel).view(-1)[1] += 1
    save_file(weights, path)


EDITS = [
    ("model/model.safetensors", edit_one_weight),
    ("model/config.json", edit_json(rope_parameters={"rope_type": "linear", "factor": 2.0})),
    ("model/generation_config.json", edit_json(eos_token_id=7)),
    ("model/tokenizer.json", edit_json(normalizer={"type": "Lowercase"})),
    ("model/tokenizer.json", edit_json(post_processor=None)),
    ("model/tokenizer_config.json", edit_json(bos_token="<unk>")),
    ("model/chat_template.jinja", lambda path: path.write_text("Hi. " + path.read_text())),
    ("encoder/model.safetensors", edit_one_weight),
    ("encoder/config.json", edit_json(hidden_act="relu")),
    ("encoder/tokenizer.json", edit_json(normalizer={"type": "Lowercase"})),
    ("encoder/tokenizer_config.json", edit_json(model_max_length=9)),
    ("encoder/1_Pooling/config.json", edit_json(pooling_mode="cls")),
    ("encoder/config_sentence_transformers.json", edit_json(prompts={"query": "Find: "})),
]


def test_every_file_of_a_model_and_an_encoder_counts_and_their_place_does_not(
    backbones, encoder, tmp_path
):
    shutil.copytree(backbones / "default", tmp_path / "model")
    shutil.copytree(encoder, tmp_path / "encoder")

    def identity():
        return method_named("rag", tmp_path / "model", tmp_path / "encoder").identity

    seen = [identity()]
    assert seen[0] == method_named("rag", backbones / "default", encoder).identity
    for file, edit in EDITS:
        edit(tmp_path / file)
        seen.append(identity())
        assert seen[-1] not in seen[:-1], file


@pytest.mark.parametrize("program", ["proteus", "mone"])
def test_a_model_whose_config_was_edited_is_scored_again(
    program, mone_run, text, tmp_path, proteus_command, mone_command
):
    run = shutil.copytree(mone_run, tmp_path / "run")
    asked = ("eval", "eval=perplexity", "eval.lengths=32", "eval.samples=2", f"data.path={text}")

    def perplexities(out):
        if program == "mone":
            mone_command(*asked, f"run={run}", "method=unwritten", f"out={tmp_path / out}")
        else:
            proteus_command(*asked, f"hf={run / 'backbone'}", f"out={tmp_path / out}")
        return [r["value"] for r in Results(tmp_path / out).rows() if r["metric"] == "perplexity"]

    (before,) = perplexities("scores")
    edit_json(rms_norm_eps=0.5)(run / "backbone/config.json")
    (fresh,) = perplexities("fresh")
    assert perplexities("scores") == [before, fresh] and fresh != before


def test_a_method_of_ones_own_is_scored_again_after_an_edit(reader, qa_file, tmp_path, monkeypatch):
    source = "from common.eval.method import Echo\nclass Edited(Echo): pass\n"
    (tmp_path / "edited_method.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    method = import_module("edited_method").Edited(reader, "mine")
    (before,) = cells_of(Qa, method, Request(data={"path": str(qa_file)}))
    (tmp_path / "edited_method.py").write_text(source.replace("pass", "swaps = False"))
    (after,) = cells_of(Qa, method, Request(data={"path": str(qa_file)}))
    assert before.settings["identity"] != after.settings["identity"]
