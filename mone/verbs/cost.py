"""`mone cost`: the cost of writing and answering, compared with answering in context.

The cost does not depend on the weights' values, so it is measured with random weights and counted
on the meta device.
"""

import math
from collections.abc import Callable
from functools import cache, cached_property, partial

import torch

from common.base.device import choose_device, has_bfloat16, shapes_only
from common.base.measure import describe_timing, multiply_adds, peak_bytes, seconds
from common.data.tokenizer import Tokenizer
from common.eval.decoding import greedy
from common.eval.evaluation import Cell, Output, evaluate, open_results
from common.eval.ranks import Ranks
from common.runs.results import Row
from common.tasks.prompts import Prompts
from mone.model.attached import Attached
from mone.model.backbone import round_to_bfloat16
from mone.model.fast import FastMoNe
from mone.model.network import Attachments, State
from mone.model.reader import Reader
from mone.schema.training import CostConfig, TrainConfig
from mone.training.building import untrained_model

PHASES = {"write": ("mone",), "answer": ("mone",), "total": ("mone", "icl")}
_counters: dict[str, "Counter"] = {}


class Counter:
    """Multiply-adds, which the paper calls FLOPs, from running the model's own operations."""

    def __init__(self, model: FastMoNe, question: int, answer: int) -> None:
        self.model, self.question, self.answer = model, question, answer

    def count(self, phase: str, method: str, length: int) -> int:
        if method == "icl":
            return self._answering(length, {})
        # Every segment runs the same operations, a short last one too.
        write = self._per_segment * math.ceil(length / self.model.settings.segment)
        answer = self._from_memory
        return {"write": write, "answer": answer, "total": write + answer}[phase]

    @cached_property
    @torch.no_grad()
    def _per_segment(self) -> int:
        segment = self._tokens(self.model.settings.segment)
        return multiply_adds(lambda: self.model.write(self.model.unwritten(), segment))

    @cached_property
    def _from_memory(self) -> int:
        return self._answering(0, self.model.attachments(self.model.unwritten()))

    @torch.no_grad()
    def _answering(self, context: int, attachments: Attachments) -> int:
        tokens, backbone = self._tokens(context + self.question + self.answer), self.model.backbone
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        layers = len(backbone.model.layers)

        def run(depth: int) -> None:
            hidden = self.model.run_layers(tokens, positions, attachments, depth)[depth]
            backbone.lm_head(hidden[:, -self.answer :])

        if attachments:
            return multiply_adds(partial(run, layers))
        # The backbone's own layers are all alike, and counting is slow.
        none, one = (multiply_adds(partial(run, depth)) for depth in (0, 1))
        return none + layers * (one - none)

    def _tokens(self, count: int) -> torch.Tensor:
        return torch.zeros(1, count, dtype=torch.long, device=self.model.backbone.device)


class Meter:
    """Time and memory, through the code that `write`, `ask` and `method=icl` run."""

    def __init__(self, model: FastMoNe, question: int, answer: int) -> None:
        self.model, self.question, self.answer = model, self._tokens(question), answer
        self.reader = Reader(model, Prompts(Tokenizer("bytes"), chat=False), "", "")

    @classmethod
    def of_untrained(cls, config: TrainConfig, device: torch.device, *sizes: int) -> "Meter":
        """With random weights, whose backbone has the precision that `mone eval` gives it."""
        model = untrained_model(config).to(device).eval()
        if has_bfloat16(device):
            round_to_bfloat16(model.backbone)
        return cls(model, *sizes)

    def measure(self, phase: str, method: str, length: int) -> Row:
        function, device = self.task(phase, method, length), self.reader.device
        holder = self.model if method == "mone" else self.model.backbone
        weights = sum(parameter.nbytes for parameter in holder.parameters())
        peak = peak_bytes(function, device)  # which also warms up
        return {"seconds": seconds(function, device), "peak_gb": (weights + peak) / 1e9}

    def task(self, phase: str, method: str, length: int) -> Callable[[], object]:
        context = self._tokens(length)
        if method == "icl":
            return partial(self._answer, context + self.question, None)
        write = partial(self.reader.write_tokens, [context])
        if phase == "answer":
            return partial(self._answer, self.question, write().state)
        return write if phase == "write" else lambda: self._answer(self.question, write().state)

    def _answer(self, prompt: list[int], state: State | None) -> None:
        """Answer from `state`, or without one with the plain backbone."""
        model = Attached(self.model, state, adapted=state is not None)
        greedy(model, [prompt], self.answer, stop=set())

    def _tokens(self, count: int) -> list[int]:
        return torch.randint(256, (count,), generator=torch.Generator().manual_seed(0)).tolist()


def shape_of(config: TrainConfig) -> FastMoNe:
    with shapes_only():
        return untrained_model(config)


def counter_of(config: TrainConfig) -> Counter:
    """Counting takes seconds, so the configs of one model share a counter."""
    key = repr([config.backbone, config.memory, config.has_memory, config.data])
    if key not in _counters:
        _counters[key] = Counter(shape_of(config), 1, 1)
    return _counters[key]


def typical_length(config: TrainConfig) -> int:
    return (min(config.data.shortest_context, config.data.context) + config.data.context) // 2


def training_flops(config: TrainConfig) -> float:
    """Training costs about three times the writing of its contexts."""
    counter = counter_of(config)
    method = "mone" if counter.model.memories else "icl"
    return 3 * 2 * config.samples * counter.count("total", method, typical_length(config))


def command(config: CostConfig) -> None:
    lengths, sizes = config.lengths, (config.question_tokens, config.answer_tokens)
    results, device = open_results(config.out), choose_device(config.trainer.accelerator)
    counter = Counter(shape_of(config), *sizes)
    meter = cache(lambda: Meter.of_untrained(config, device, *sizes))

    def count(phase: str, method: str, length: int) -> Row:
        return {"tflops": counter.count(phase, method, length) / 1e12}

    def measure(phase: str, method: str, length: int) -> Row:
        return meter().measure(phase, method, length)

    settings: Row = {"backbone": config.backbone.to_dict(), "memory": config.memory.to_dict()}
    settings |= {"question_tokens": config.question_tokens, "answer_tokens": config.answer_tokens}
    kinds = [(count, settings, 1)]
    if config.measure:
        kinds.append((measure, settings | describe_timing(device), config.repeats))
    cells = [
        Cell(phase, [Output(method, n)], notes, repeats, 1, partial(_one, how, phase, method, n))
        for how, notes, repeats in kinds
        for n in lengths
        for phase, methods in PHASES.items()
        for method in methods
    ]
    evaluate(cells, results, Ranks("cpu"))


def _one(
    how: Callable[..., Row], phase: str, method: str, length: int, _: list[int]
) -> list[list[Row]]:
    return [[{"scores": how(phase, method, length)}]]
