"""What `gpu_report.py` runs. Each case returns its figures, or raises.

The imports are inside the cases, so that a missing package fails only those that need it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from common.base.measure import peak_bytes, seconds
from proteus.workloads import OPS, Workload

Figures = dict[str, Any]
PRELOADED = ("proteus.bench", "mone.verbs.bench", "common.cli.config")
# The main models come first, as the time may run out.
MAIN_MODELS = ("titans", "comba", "gated_deltanet")
OTHER_MODELS = ("swla", "hope", "transformer", "retnet", "deltanet")
# The heads of size 760m: their number, and the widths of keys and of values.
HEADS = {
    "comba": (6, 256, 256),
    "gated_deltanet": (6, 256, 512),
    "retnet": (6, 256, 512),
    "deltanet": (12, 128, 128),
}
OTHER_HEADS = (24, 64, 64)
LARGEST_ERROR = 0.03
TIMED_STEPS = 3


@dataclass(frozen=True)
class Cases:
    device: torch.device
    small: bool

    def checks(self) -> dict[str, Callable[[], Figures]]:
        """These take no timings, so they can run at once. Most of their time is compiling."""
        cases: dict[str, Any] = {f"kernel/{op}": partial(self.kernel, op) for op in OPS}
        if self.device.type == "cuda" and find_spec("flash_attn"):
            cases["kernel/flash-attn"] = self.flash_attention
        return cases

    def timings(self) -> dict[str, Callable[[], Figures]]:
        lengths = (64, 256) if self.small else (32768, 131072)
        cases: dict[str, Any] = {f"train/{name}": partial(self.train, name) for name in MAIN_MODELS}
        cases |= {f"answer/{length}": partial(self.answer, length) for length in lengths}
        cases["train/mone"] = self.train_mone
        cases |= {f"train/{name}": partial(self.train, name) for name in OTHER_MODELS}
        # `auto` checkpoints Titans for the sake of a larger micro-batch. This is the other choice.
        plain = partial(self.train, "titans", "activation_checkpointing=false")
        cases["no-checkpointing/titans"] = plain
        return cases | {
            f"compiled/{n}": partial(self.train, n, "compile=true") for n in MAIN_MODELS
        }

    def kernel(self, op: str) -> Figures:
        """The fused kernel in bfloat16 against the torch form in float64, on the same inputs."""
        heads, keys, values = (2, 16, 16) if self.small else HEADS.get(op, OTHER_HEADS)
        kernel = "cpp" if self.device.type == "cpu" else "triton" if op == "titans" else "fla"
        ours, exact = (
            Workload(83 if self.small else 8192, heads, keys, 1, self.device, dtype, values)
            for dtype in (torch.bfloat16, torch.float64)
        )
        pairs = zip(ours.results(op, kernel), exact.results(op, "torch", ours), strict=True)
        errors = torch.stack([(a - b).norm() / b.norm() for a, b in pairs])
        figures = {"output_error": errors[0].item(), "gradient_error": errors[1:].max().item()}
        if not errors.max() <= LARGEST_ERROR:
            raise ArithmeticError(f"{kernel} is over {LARGEST_ERROR:.0%} from float64: {figures}")
        return {"kernel": kernel} | figures

    def flash_attention(self) -> Figures:
        from proteus.layers.attention import flash_attention

        if flash_attention(self.device, torch.bfloat16, 64) is None:
            raise RuntimeError("It does not run, or disagrees with SDPA")
        return {"kernel": "flash-attn"}

    def train(self, name: str, *overrides: str) -> Figures:
        from common.base.device import gpu_memory
        from common.bench import Bench
        from common.train.parallelize import parallelize
        from common.train.sizing import Sizing
        from proteus.bench import fit_step
        from proteus.schema.training import BenchConfig
        from proteus.train import build_model, sized_tokenizer

        recipe = ["size=micro" if self.small else "recipe=paper", f"model={name}", *overrides]
        recipe += ["schedule.blocks=1"] * (name == "transformer")
        config = self._compose(BenchConfig, recipe)
        bench, length = Bench(config, ()), config.data.context
        sizing = Sizing(config.data.micro_batch_size, config.activation_checkpointing)
        if room := gpu_memory(self.device):
            sizing = fit_step(config, length, room, bench.mixed)
        config = config.replace(activation_checkpointing=sizing.activation_checkpointing)
        with self.device:
            model = build_model(config, sized_tokenizer(config))
            tokens = torch.randint(model.config.vocab_size, (sizing.micro_batch_size, length))
        parallelize(model, compile=config.compile)
        return sizing._asdict() | self._steps(model, config, bench, tokens)

    def train_mone(self) -> Figures:
        from common.bench import Bench
        from common.train.parallelize import parallelize
        from mone.training.building import untrained_model
        from mone.training.trainable import TrainableMoNe

        config = self._mone_config()
        model = TrainableMoNe(untrained_model(config).to(self.device), config)
        parallelize(model, config.activation_checkpointing)
        shape = (config.data.micro_batch_size, config.data.context)
        context = torch.randint(256, shape, device=self.device)
        return self._steps(model, config, Bench(config, ()), context[:, :64], context)

    def answer(self, length: int) -> Figures:
        """Reading `length` tokens and answering one question, by MoNe and in context."""
        from mone.verbs.cost import Meter

        meter = Meter.of_untrained(self._mone_config(), self.device, 64, 16)
        mone, icl = (meter.measure("total", method, length) for method in ("mone", "icl"))
        theirs = {f"in_context_{key}": value for key, value in icl.items()}
        return mone | theirs | {"speedup": icl["seconds"] / mone["seconds"]}

    def _steps(self, model: Any, config: Any, bench: Any, *batch: torch.Tensor) -> Figures:
        """Train on one batch again and again, so that the loss must fall."""
        from common.bench import training_step
        from common.train.hardware import peak_flops

        losses, score = [], model.score

        def noting(*arguments: torch.Tensor) -> Any:
            result = score(*arguments)
            losses.append(result.loss.detach() / batch[0].numel())
            return result

        model.score = noting
        # There is no warm-up here, and without one the recipe's rate would overshoot.
        config = config.replace(optimizer=config.optimizer.replace(lr=config.optimizer.lr / 40))
        step = training_step(model, config, batch[0], bench.autocast, *batch[1:])
        first_step = seconds(step, self.device)
        held = torch.cuda.memory_allocated(self.device) if self.device.type == "cuda" else 0
        peak = held + peak_bytes(step, self.device)
        taken = min(seconds(step, self.device) for _ in range(TIMED_STEPS))
        first, last = losses[0].item(), losses[-1].item()
        if not (math.isfinite(first) and last < first):
            raise ArithmeticError(f"The loss went from {first:.4g} to {last:.4g}")
        speed, flops = batch[-1].numel() / taken, model.flops_per_token(batch[-1].shape[1])
        rated = peak_flops(self.device, bench.precision)
        return {
            "first_step_seconds": first_step,
            "seconds": taken,
            "tokens_per_second": speed,
            **({"mfu": speed * flops / rated} if flops and rated else {}),
            "peak_gb": peak / 1e9,
            "first_loss": first,
            "last_loss": last,
        }

    def _mone_config(self) -> Any:
        from mone.schema.training import BenchConfig

        small = ["recipe=tiny", "backbone.hidden_size=32", "data.micro_batch_size=2"]
        return self._compose(BenchConfig, small if self.small else [])

    def _compose(self, schema: Any, overrides: list[str]) -> Any:
        from common.cli.config import Composer

        return Composer(schema).load([*overrides, f"trainer.accelerator={self.device.type}"])
