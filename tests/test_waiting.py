"""After its first, no step of training or decoding would wait for a GPU."""

import sys
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from common.eval.decoding import greedy
from common.train.model import Trainable
from common.train.module import TrainingModule
from common.train.monitor import Monitor
from mone.model.attached import Attached
from tests.helpers import MODELS, ROOT, micro_model, random_ids
from tests.mone.test_model import SWITCHES, trained

aten = torch.ops.aten
QUICK = ("titans", "comba", "hope")
ON_THE_HOST = ("host_arguments",)  # the loop calls it before a batch goes to the device
DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Transfers(TorchDispatchMode):
    """Notes where our code does what on a GPU copies to or from the host."""

    def __init__(self):
        super().__init__()
        self.found, self.on_host = [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is aten.lift_fresh.default:  # a tensor from a list, also as an index
            waits = args[0].ndim > 0
        elif func is aten.index.Tensor:
            waits = any(x is not None and x.dtype == torch.bool for x in args[1])
        else:
            waits = DEPENDS_ON_VALUES & set(func.tags) and id(args[0]) not in self.on_host
        if waits:
            self.note(func)
        return func(*args, **kwargs or {})

    def note(self, func):
        frame = sys._getframe()
        if any(caller.f_code.co_name in ON_THE_HOST for caller, _ in traceback.walk_stack(frame)):
            return
        while frame.f_code.co_filename == __file__ or "/torch/" in frame.f_code.co_filename:
            frame = frame.f_back
        file = Path(frame.f_code.co_filename)
        is_ours = any(file.is_relative_to(ROOT / name) for name in ("proteus", "mone", "common"))
        if is_ours and not file.is_relative_to(ROOT / "common/data"):
            self.found.append(f"{func} at {file.name}:{frame.f_lineno}")


@contextmanager
def counting():
    class Undispatched(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu):
                transfers.note(func)
            return func(*args, **kwargs or {})

    with Transfers() as transfers, Undispatched():
        yield transfers


@pytest.mark.parametrize(
    "keys",
    [
        *QUICK,
        *(pytest.param(name, marks=pytest.mark.slow) for name in MODELS if name not in QUICK),
        "titans kernel=torch",
        "titans schedule=learned",
        "comba schedule.axis=values",
    ],
)
def test_a_model_trains_and_decodes_with_no_transfer(keys):
    """The length is no multiple of Titans' chunk, and one prompt is padded."""
    model, tokens = micro_model(*keys.split()).train(), random_ids(2, 37)
    model.score(tokens, tokens)
    with counting() as transfers:
        model.score(tokens, tokens).loss.backward()
    assert transfers.found == []

    def after_the_prompt(_, scores):
        if not seen:
            transfers.found.clear()
        seen.append(scores)
        return scores

    seen, real = [], torch.tensor([[1, 1, 1], [0, 1, 1]])
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "logits_processor": [after_the_prompt]}
    with counting() as transfers:
        model.eval().generate(tokens[:, :3], attention_mask=real, **options)
    assert len(seen) == 3 and transfers.found == []


@pytest.mark.parametrize("switches", SWITCHES)
def test_mone_writes_and_decodes_with_no_transfer(switches):
    model, context = trained(**switches), random_ids(2, 29)
    model.stacks, context[1, 9:] = True, -1
    with counting() as transfers:
        state = model.write(model.unwritten(2), context)
        sum(fast.weights.sum() for fast in state.values()).backward()
    assert transfers.found == []

    counts = []
    for tokens in (1, 4):  # the prompts go to the device, and the answers come back
        with counting() as transfers:
            greedy(Attached(model, state), [[1, 2], [3]], tokens, set())
        counts.append(len(transfers.found))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(
    "keys",
    [
        "model=titans",
        "model=comba data.reset_documents=true",
        "model=hope model.mask_forward=true",
        "memory.layers=2 memory.read_while_writing=true memory.adapt_while_writing=true",
        "method=lora",
    ],
)
def test_the_loop_reads_from_the_device_only_between_steps(
    keys, micro, quick, tmp_path, proteus_command, mone_command, monkeypatch
):
    start, end, steps = TrainingModule.on_train_batch_start, Monitor.on_train_batch_end, {}

    def starting(module, batch, index):
        # Else `score` would call `host_arguments` itself, on the device.
        has_none = type(module.model).host_arguments is Trainable.host_arguments
        needs_none = keys.startswith("model=") and "reset_documents" not in keys
        assert batch.arguments or has_none or needs_none
        if index % 2 == 0:
            transfers.found = steps[module.step] = []
            # An optimizer that is not fused keeps its count of steps on the host.
            states = module.trainer.optimizers[0].state.values()
            transfers.on_host = {id(state["step"]) for state in states}
        start(module, batch, index)

    def ending(monitor, trainer, module, outputs, batch, index):
        if index % 2:
            transfers.found = []
        end(monitor, trainer, module, outputs, batch, index)

    monkeypatch.setattr(TrainingModule, "on_train_batch_start", starting)
    monkeypatch.setattr(Monitor, "on_train_batch_end", ending)
    sizes = ("trainer.max_steps=2", "data.micro_batch_size=2", "activation_checkpointing=true")
    with counting() as transfers:
        if keys.startswith("model="):
            proteus_command(*micro, *keys.split(), *sizes, f"out={tmp_path}")
        else:
            mone_command(*quick, *keys.split(), *sizes, "data.batch_size=4", f"out={tmp_path}")
    assert steps[1] == []
    assert steps[0] or not keys.startswith("model=")  # the schedule's table goes there once
