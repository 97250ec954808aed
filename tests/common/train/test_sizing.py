"""Fitting a step to the device, and what FSDP sends."""

import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp._fully_shard import _fsdp_param_group

from common.runs.checkpoints import Checkpoints
from common.train import loop, module
from common.train.sizing import choose_sizing
from proteus.layers.block import Block
from proteus.model import ProteusForCausalLM
from tests.helpers import composer, history, micro_model


def asking_for(micro_batch, checkpointing):
    keys = [f"data.micro_batch_size={micro_batch}", f"activation_checkpointing={checkpointing}"]
    return composer("proteus").load(keys)


def needed(sizing):
    return 25 + sizing.micro_batch_size * (1 if sizing.activation_checkpointing else 10)


@pytest.mark.parametrize(
    ("micro_batch", "checkpointing", "room", "expected"),
    [
        ("auto", "auto", 1000, (12, False)),
        ("auto", "auto", 100, (4, False)),  # 5 would fit, and does not divide 12
        ("auto", "auto", 40, (6, True)),
        ("auto", "auto", 10, (1, True)),
        ("auto", "auto", None, (1, True)),
        ("auto", True, 100, (12, True)),
        ("auto", False, 40, (1, False)),
        (5, "auto", 100, (4, False)),
        (6, "auto", 100, (6, True)),
    ],
)
def test_the_choice(micro_batch, checkpointing, room, expected):
    assert choose_sizing(asking_for(micro_batch, checkpointing), 12, room, needed) == expected


def test_titans_is_checkpointed_for_the_sake_of_a_larger_micro_batch():
    for name, expected in (("comba", (1, False)), ("titans", (4, True))):
        filling = micro_model(name).filling_batch()
        assert choose_sizing(asking_for("auto", "auto"), 4, 50, needed, filling) == expected


def test_a_run_trains_as_auto_has_chosen(micro, tmp_path, proteus_command, monkeypatch):
    score, seen = ProteusForCausalLM.score, set()

    def noting(model, tokens, targets):
        seen.add((len(tokens), model.is_activation_checkpointing))
        return score(model, tokens, targets)

    monkeypatch.setattr(ProteusForCausalLM, "score", noting)
    auto = ("data.micro_batch_size=auto", "activation_checkpointing=auto", "trainer.max_steps=1")
    for room, expected in ((10**10, (4, False)), (10**5, (1, True))):
        monkeypatch.setattr(loop, "gpu_memory", lambda _, room=room: room)
        seen.clear()
        result = proteus_command(*micro, *auto, "model=comba", f"out={tmp_path / str(room)}")
        assert seen == {expected} and f"micro-batches of {expected[0]}" in result.err
    dry = proteus_command(*micro, *auto, "trainer.accelerator=cuda", "dry_run=true", "gpu=l40s")
    assert "L40S's 48 GB, auto gives micro-batches of 4, without" in dry.out
    assert "or auto" in proteus_command(*micro, "data.micro_batch_size=all", status=2).err


def test_fsdp_gathers_bfloat16_reduces_once_and_changes_nothing(
    micro, tmp_path, proteus_command, monkeypatch
):
    command = (*micro, "trainer.precision=bf16-mixed", "data.micro_batch_size=2")
    command += ("trainer.max_steps=2", "data.context=16", "data.validation_samples=2")
    proteus_command(*command, f"out={tmp_path / 'single'}")
    forward, dtypes = Block.forward, set()

    def noting(block, x, *others):
        mixer = block.mixer
        dtypes.add((mixer.qkv_proj.weight.dtype, mixer.decay.bias.dtype, mixer.w1.dtype, x.dtype))
        return forward(block, x, *others)

    def reductions(out):
        join, reduce = torch.distributed.init_process_group, _fsdp_param_group.foreach_reduce
        fsdp = ("trainer=fsdp", "trainer.devices=1", "trainer.timeout_minutes=90")
        with (
            mock.patch.dict(os.environ),
            mock.patch.object(torch.distributed, "init_process_group", wraps=join) as joins,
            mock.patch.object(_fsdp_param_group, "foreach_reduce", wraps=reduce) as reduces,
        ):
            try:
                proteus_command(*command, *fsdp, f"out={out}")
            finally:
                if torch.distributed.is_initialized():
                    torch.distributed.destroy_process_group()
        assert joins.call_args.kwargs["timeout"] == timedelta(minutes=90)
        assert history(out) == [pytest.approx(r, rel=1e-4) for r in history(tmp_path / "single")]
        return reduces.call_count

    monkeypatch.setattr(Block, "forward", noting)
    once = reductions(tmp_path / "deferred")
    assert dtypes == {(torch.bfloat16, *[torch.float32] * 3)}
    monkeypatch.setattr(module, "memory_of", lambda _: 1000)
    assert reductions(tmp_path / "tight") == 2 * once > 0


def test_a_checkpoint_is_read_again_only_if_it_has_changed(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for step in (1, 2):
        torch.save({}, checkpoints.path(step))
    with mock.patch("zipfile.ZipFile.testzip", return_value=None) as check:
        assert (checkpoints.newest(), checkpoints.newest(), check.call_count) == (2, 2, 1)
    checkpoints.path(2).write_bytes(b"cut")
    assert checkpoints.newest() == 1
