import random
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import mone
from common.eval.method import InContext
from common.eval.retrieval import Retrieval
from common.runs.folder import RunFolder
from common.runs.results import Results
from common.tasks.building import build_task_source
from mone.baselines import Adapted
from mone.methods import FromMemory
from mone.paper.studies import break_even
from tests.sources import example_of


@pytest.mark.parametrize("name", ["mone", "icl", "rag", "lora"])
def test_serving_gives_evaluations_logits_for_work_that_the_context_adds_little_to(name, mone_run):
    reader, source = mone.load(mone_run), build_task_source(RunFolder(mone_run).training().data)
    source.use_tokenizer(reader.tokenizer)
    if name == "lora":
        reader.model.memories.clear()
    method = {
        "lora": lambda: Adapted(reader, name),
        "mone": lambda: FromMemory(reader, name),
        "icl": lambda: InContext(reader, name),
        "rag": lambda: Retrieval(reader, name, mone_run / "backbone", "mean", "", "", 16, [2]),
    }[name]()
    example, logits = example_of(source, "niah_multikey_1", 1000, 0), []
    reader.model.backbone.lm_head.register_forward_hook(lambda *call: logits.append(call[2]))
    server = method.serve(example.context, 3)
    logits.clear()
    for question in example.questions:  # each meets what the one before has left in the cache
        with FlopCounterMode(display=False) as whole:
            next(method.answer([replace(example, questions=(question,))], 3))
        expected, logits[:] = logits[:], []
        with FlopCounterMode(display=False) as served:
            server(question)
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)
        assert served.get_total_flops() < 0.2 * whole.get_total_flops()
        logits.clear()


def test_what_is_kept_is_the_memory_or_the_keys_and_values(mone_run, tmp_path, mone_command):
    asked = ("eval", f"run={mone_run}", f"out={tmp_path}", "eval=serving", "eval.samples=1")
    for method in ("mone", "icl"):
        mone_command(*asked, "eval.questions=[3,1]", "eval.lengths=[200,800]", f"method={method}")
    rows = {(r["method"], r["length"], r["metric"]): r["value"] for r in Results(tmp_path).rows()}
    for length in (200, 800):
        assert rows["mone", length, "kept_mb"] == 4 * 2 * 2 * (2 * 3 * 16 * 16) / 1e6
        cache = 4 * 2 * 2 * 32 * length / 1e6
        assert rows["icl", length, "kept_mb"] == pytest.approx(cache, rel=0.05)
        assert rows["icl", length, "peak_mb@3"] > cache


def test_the_break_even_point_is_where_counting_finds_it():
    generator, seen = random.Random(0), set()
    for _ in range(500):
        ours, theirs = ((generator.randint(0, 30), generator.randint(1, 4)) for _ in range(2))
        wins = [n for n in range(1, 100) if ours[0] + n * ours[1] < theirs[0] + n * theirs[1]]
        if len(wins) in (0, 99):
            expected = "always" if wins else "never"
        else:
            expected = f"up to {wins[-1]}" if wins[0] == 1 else f"from {wins[0]}"
        noun = " question" if wins == [1] else " questions"
        assert break_even(ours, theirs).removesuffix(noun) == expected
        seen.add(expected.split()[0])
    assert len(seen) == 4
