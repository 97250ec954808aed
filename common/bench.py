"""What both `bench` commands share: the settings, the timing and the table."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from common.base.device import choose_device
from common.base.measure import peak_bytes, race
from common.base.products import fast_attention, fast_products
from common.base.terminal import quantity
from common.config.training import BenchConfig, TrainingConfig
from common.train import hardware
from common.train.optimizers import build_optimizer

ROW = "{:<22}{:>9}{:>11}{:>12}{:>10}{:>7}"


class Timed(NamedTuple):
    name: str
    length: int
    tokens: int  # tokens processed per call
    function: Callable[[], object]
    held: int = 0  # bytes already allocated before the call
    flops_per_token: float | None = None


class Bench:
    def __init__(self, config: BenchConfig, offered: tuple[str, ...]) -> None:
        hardware.tune_process()
        self.what, self.repeats = config.what or offered, config.repeats
        self.lengths = config.lengths or [config.data.context]
        self.device = choose_device(config.trainer.accelerator)
        self.precision = hardware.choose_precision(config.trainer.precision, self.device.type)
        self.mixed = self.precision.startswith("bf16")
        hardware.allow_tf32(self.precision)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed)

    def run(self, cases: Iterable[Timed]) -> None:
        rated = hardware.peak_flops(self.device, self.precision)
        peak, facts = rated or self._product_flops(), hardware.describe(self.device, 1)
        for number, case in enumerate(cases):
            if number == 0:  # printed late, so that invalid input produces no output
                threads = quantity(torch.get_num_threads(), "thread")
                print(f"{facts['name']}, {threads}, {self.precision}")
                source = "rated" if rated else "measured"
                tflops = f"{peak / 1e12:.3g} TFLOP/s"
                print(f"Best of {self.repeats}. MFU is relative to a {source} peak of {tflops}.")
                print(ROW.format("", "length", "seconds", "tokens/s", "peak MB", "MFU"))
            speed = case.tokens / (taken := race([case.function], self.device, self.repeats)[0])
            memory = (case.held + peak_bytes(case.function, self.device)) / 1e6
            mfu = f"{speed * case.flops_per_token / peak:.0%}" if case.flops_per_token else "-"
            figures = f"{case.length:,}", f"{taken:.4f}", f"{speed:,.0f}", f"{memory:,.0f}", mfu
            print(ROW.format(case.name, *figures), flush=True)

    def _product_flops(self) -> float:
        size = 8192 if self.device.type == "cuda" else 1024
        x = torch.randn(size, size, device=self.device).to(
            torch.bfloat16 if self.mixed else torch.float32
        )
        with fast_products(self.device, size, size):
            return 2 * size**3 / race([lambda: x @ x], self.device, 5)[0]


def training_step(
    model: Any,
    config: TrainingConfig,
    tokens: torch.Tensor,
    autocast: Callable[[], AbstractContextManager[object]],
    *context: torch.Tensor,
) -> Callable[[], None]:
    """Return one step of a bare loop over a `Trainable`, with `tokens` as their own targets."""
    optimizer = build_optimizer(config.optimizer, model.train())
    parameters, width = list(model.parameters()), model.width()
    count = max(each.numel() for each in (tokens, *context))

    def step() -> None:
        with fast_products(tokens.device, count, width), fast_attention(tokens, *context):
            with autocast():
                loss = model.score(tokens, tokens, *context).loss / tokens.numel()
            loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step
