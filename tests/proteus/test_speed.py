"""What makes training fast changes nothing. The speeds themselves are in scripts/."""

import logging
from functools import partial

import pytest
import torch

from proteus.model import ProteusForCausalLM
from tests.helpers import MODELS, history


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "eager") for name in ("titans", "hope")),  # tracing alone takes seconds
        pytest.param("learned", "inductor", marks=pytest.mark.slow),
        *(
            pytest.param(name, "inductor", marks=pytest.mark.slow)
            for name in (*MODELS, "mone")
            if name != "kda"  # on a CPU its rule runs outside the graph; tests/gpu/ compiles it
        ),
    ],
)
def test_compiling_gives_the_eager_losses_and_happens_once(
    name, backend, micro, quick, tmp_path, proteus_command, mone_command, monkeypatch
):
    """Hope's blocks open from step to step, and the others' inside each."""
    from mone.training.trainable import TrainableMoNe

    command, arguments = (
        proteus_command,
        (*micro, f"{'schedule' if name == 'learned' else 'model'}={name}"),
    )
    arguments += ("model.mask_forward=true",) * (name == "hope")
    if name == "mone":
        command, arguments = mone_command, (*quick, "trainer.log_every_n_steps=5")
    arguments += ("trainer.max_steps=15", "optimizer.lr=1e-3")  # a high rate amplifies rounding
    command(*arguments, f"out={tmp_path / 'eager'}")
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    kind, stats = (
        TrainableMoNe if name == "mone" else ProteusForCausalLM,
        torch._dynamo.utils.counters["stats"],
    )
    graphs, begin_step = [], kind.begin_step
    monkeypatch.setattr(
        kind, "begin_step", lambda *x: graphs.append(stats["unique_graphs"]) or begin_step(*x)
    )
    command(*arguments, "compile=true", f"out={tmp_path / 'compiled'}")
    assert graphs[0] < graphs[1] and graphs[-1] == graphs[5 if name == "mone" else 1]
    assert history(tmp_path / "compiled") == [
        pytest.approx(row, abs=2e-3) for row in history(tmp_path / "eager")
    ]


def test_both_bench_commands(proteus_command, mone_command):
    quick = ("bench", "repeats=1", "lengths=[32,64]", "trainer.accelerator=cpu")
    for table, names in (
        (proteus_command(*quick, "size=micro").out, ("titans op", "training step", "decoding")),
        (mone_command(*quick, "recipe=tiny").out, ("write", "answer", "training step")),
    ):
        assert [table.count(f"\n{name} ") for name in names] == [2, 2, 2]
    assert "Give a list of op, step" in proteus_command("bench", "what=all", status=2).err


@pytest.mark.parametrize(
    "name", ["titans", "comba", "hope", pytest.param("mone", marks=pytest.mark.slow)]
)
def test_checkpointing_compiles_the_same_graphs_at_any_depth(
    name, micro, quick, tmp_path, proteus_command, mone_command, monkeypatch, caplog
):
    """Twelve layers are more than dynamo's limit of eight graphs for one function."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    monkeypatch.setattr(logging.getLogger("torch._dynamo"), "propagate", True)
    command, arguments, depth = proteus_command, (*micro, f"model={name}"), "model"
    if name == "mone":
        command, arguments, depth = mone_command, (*quick, "memory.layers=null"), "backbone"
    stats, graphs = torch._dynamo.utils.counters["stats"], []
    for layers in (4, 12):
        torch.compiler.reset()
        before = stats["unique_graphs"]
        command(
            *arguments,
            *("compile=true", "trainer.max_steps=2", f"out={tmp_path / str(layers)}"),
            *(f"{depth}.num_hidden_layers={layers}", "activation_checkpointing=true"),
        )
        graphs.append(stats["unique_graphs"] - before)
    assert "recompile_limit" not in caplog.text
    assert 0 < graphs[0] == graphs[1]
