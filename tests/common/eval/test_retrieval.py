"""The encoder is used as its own files say, in float32, and none of its code or pickles is run."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

from common.errors import UserError
from common.eval.encoder import own_prompts
from common.eval.evaluation import evaluate
from common.eval.ranks import Ranks
from common.eval.retrieval import Prompted, Retrieval
from common.eval.scoring import task_cells
from common.runs.results import Results
from common.tasks.example import Example, Question
from common.tasks.qa import Qa
from common.tasks.task import Request
from tests.helpers import documents
from tests.small_models import save_encoder

POOLINGS = {"cls": lambda x: x[0], "mean": lambda x: x.mean(0), "lasttoken": lambda x: x[-1]}


def retrieval(reader, folder, pooling=None, prefixes=(None, None)):
    return Retrieval(reader, "rag", str(folder), pooling, *prefixes, chunk=8, k=[1])


@pytest.mark.parametrize(
    ("declared", "chosen"), [("mean", None), ("cls", None), ("lasttoken", None), ("cls", "mean")]
)
def test_the_pooling_and_the_prompts_are_the_encoders_own(declared, chosen, reader, tmp_path):
    save_encoder(tmp_path, declared, {"query": "Find: ", "passage": "Text: "})
    rag, texts = retrieval(reader, tmp_path, chosen), ["a block", "the memory opens a block"]
    assert rag.prefixes == ("Find: ", "Text: ")
    model, tokenizer = AutoModel.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    hidden = [model(torch.tensor([tokenizer.encode(f"Text: {t}")]))[0][0] for t in texts]
    expected = F.normalize(torch.stack(list(map(POOLINGS[chosen or declared], hidden))))
    actual = rag._embed([Prompted("Text: ", text) for text in texts])
    torch.testing.assert_close(actual, expected)


def test_only_bge_gets_its_instruction_and_a_key_replaces_a_prompt(reader, encoder):
    rag = retrieval(reader, encoder)
    assert rag.prefixes == ("", "")
    assert own_prompts(rag.encoder, "BAAI/bge-large-en-v1.5")[0].startswith("Represent")
    assert retrieval(reader, encoder, prefixes=("Q: ", None)).prefixes == ("Q: ", "")


def test_the_ranking_is_the_same_under_autocast(reader, encoder):
    rag = retrieval(reader, encoder)
    example = Example(" ".join(documents(8)), (Question("Which block?", "", ("a",)),))
    with torch.autocast("cpu", torch.bfloat16):
        ranked = rag.retrieve(example)
    assert len(ranked) > 100 and ranked == rag.retrieve(example)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("own_code.Head", "not supported"), ("sentence_transformers.models.Dense", "safetensors")],
)
def test_a_module_with_code_or_a_pickle_is_refused(kind, cause, reader, encoder, tmp_path):
    folder = shutil.copytree(encoder, tmp_path / "encoder")
    modules = json.loads((folder / "modules.json").read_text())
    modules.append({"idx": 2, "name": "2", "path": "head", "type": kind})
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "head").mkdir()
    (folder / "head/config.json").write_text('{"in_features": 16, "out_features": 4}')
    torch.save({}, folder / "head/pytorch_model.bin")
    with pytest.raises(UserError, match=f"loaded: .*{cause}"):
        retrieval(reader, folder)


def test_a_chunk_that_is_too_long_for_the_encoder_is_counted(reader, encoder, qa_file, tmp_path):
    rag, request = retrieval(reader, encoder), Request(samples=2, data={"path": str(qa_file)})
    for limit, expected in ((512, None), (4, 2)):
        rag.encoder.max_seq_length, results = limit, Results(tmp_path / str(limit))
        evaluate(task_cells(Qa, rag, request), results, Ranks("cpu"))
        row = results.rows()[0]
        assert row.get("encoder_cut") == expected and ("notes" in row) == bool(expected)
