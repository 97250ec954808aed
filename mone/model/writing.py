"""Streams of tokens into memories, piece by piece, without waiting for the device."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import count, islice
from typing import cast

import torch
from torch import Tensor

from common.base.device import mixed_precision
from common.base.products import fast_products
from common.data.batches import NO_TOKEN
from common.errors import first_line
from mone.model.network import MoNe, State
from mone.model.segments import START, Place, first_lead
from mone.schema.model import PAPER

TOKENS_AT_ONCE = 2048  # independent segments run together, up to this many tokens
CHECK_EVERY = 16  # pieces between checks for overflow, each of which waits for the device
RECORD_AFTER = 4  # pieces of one shape, so that a short text does not pay for a CUDA graph
GRAPH_DEVICES = ("cuda",)
GRAPH_TOLERANCE = 1e-2  # of the change that a piece makes

_graphs_in_use = threading.Lock()  # a graph has one set of buffers, whichever thread replays it

Step = Callable[..., tuple[Tensor, ...]]


class Writer:
    """On a GPU, it records the writing of a whole piece as a CUDA graph, and replays that."""

    def __init__(self, model: MoNe) -> None:
        self.model = model
        self.key: object = None  # what the graph was recorded for
        self.pieces = 0
        self.graph: Step | None = None

    @torch.no_grad()
    def write(
        self, state: State, streams: Sequence[Iterator[int]], place: Place = START
    ) -> tuple[State, list[int]]:
        """Write a stream to each row of `state`. Return the state, and each row's new tokens.

        It stops early once every row has overflowed.
        """
        with _graphs_in_use if self._can_replay() else nullcontext():
            return self._write(state, streams, place)

    def _can_replay(self) -> bool:
        """Whether a piece's operations are the same wherever it stands in the text."""
        device, settings = self.model.backbone.device, self.model.settings
        is_uniform = settings.kind == PAPER and settings.local_positions and settings.blocks == 1
        return device.type in GRAPH_DEVICES and is_uniform

    def _write(
        self, state: State, streams: Sequence[Iterator[int]], place: Place
    ) -> tuple[State, list[int]]:
        model = self.model
        device, hidden = model.backbone.device, model.backbone.config.hidden_size
        segments = max(1, TOKENS_AT_ONCE // (model.settings.segment * len(streams)))
        width = segments * model.settings.segment
        lengths = [0] * len(streams)
        lead = first_lead(model.backbone, len(streams), model.settings.overlap)
        for piece in count():
            rows = [list(islice(stream, width)) for stream in streams]
            if not (longest := max(map(len, rows))):
                break
            padded = [row + [NO_TOKEN] * (longest - len(row)) for row in rows]
            context = torch.tensor(padded).to(device, non_blocking=True)
            if longest == width and self._can_replay():
                state = self._replayed(state, context, lead)
            else:
                here = Place(place.tokens + piece * width, place.segments + piece * segments, lead)
                at_once = len(rows) * min(longest, model.settings.segment)
                with mixed_precision(device), fast_products(device, at_once, hidden):
                    state = model.write(state, context, here)
            lead = torch.cat([lead, context], 1)[:, longest:]
            lengths = [length + len(row) for length, row in zip(lengths, rows, strict=True)]
            if (piece + 1) % CHECK_EVERY == 0 and not any(finite_rows(state)):
                break
        if self.graph is None:
            return state, lengths
        # The next replay overwrites the graph's outputs.
        return _as_state(state, [x.clone() for fast in state.values() for x in fast]), lengths

    def _replayed(self, state: State, context: Tensor, lead: Tensor) -> State:
        def step(context: Tensor, lead: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
            with mixed_precision(context.device):
                after = self.model.write(_as_state(state, tensors), context, Place(lead=lead))
            return tuple(x for layer in state for x in after[layer])

        inputs = context, lead, *(x for fast in state.values() for x in fast)
        weights = [parameter.data_ptr() for parameter in self.model.parameters()]
        if (key := (context.shape, torch.is_inference_mode_enabled(), weights)) != self.key:
            self.key, self.pieces, self.graph = key, 0, None
        self.pieces += 1
        outputs = (self.graph or step)(*inputs)
        if self.pieces == RECORD_AFTER:
            self.graph = _recorded(step, inputs, outputs)
        return _as_state(state, outputs)


def finite_rows(state: State) -> list[bool]:
    tensors = (x for own in state.values() for x in own)
    return torch.stack([x.reshape(len(x), -1).isfinite().all(1) for x in tensors]).all(0).tolist()


def _recorded(step: Step, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> Step | None:
    """Return `step` as a CUDA graph, unless that fails or gives other results."""
    try:
        # Autocast's cached copies of the weights would be freed under the graph.
        with torch.autocast(inputs[0].device.type, enabled=False, cache_enabled=False):
            # Recorded on other values, so that the check below can tell if any were baked in.
            blank = tuple(x.new_zeros(x.shape) for x in inputs)
            graph = cast(Step, torch.cuda.make_graphed_callables(step, blank, num_warmup_iters=1))
        for actual, after, before in zip(graph(*inputs), expected, inputs[2:], strict=True):
            error, change = ((x - after).nan_to_num().norm() for x in (actual, before))
            if error > GRAPH_TOLERANCE * change:
                raise RuntimeError("its results differ")
    except RuntimeError as error:
        warnings.warn(f"Writing runs without a CUDA graph: {first_line(error)}.", stacklevel=1)
        return None
    return graph


def _as_state(like: State, tensors: Sequence[Tensor]) -> State:
    rest = iter(tensors)
    return {index: own._make(islice(rest, len(own))) for index, own in like.items()}
