"""`FastMoNe`: the writes of `MoNe` in less time, and its backward pass in less memory.

batching        segments that do not read the memory pass through the backbone together
reuse           a memory takes the projections that its layer's attention has just computed
stacking        except on a CPU, all layers are written in one batched operation
caching         the output of the frozen layers can come from the disk
recomputation   the backward pass can run each layer and each write again
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor, is_grad_enabled, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.utils.checkpoint import checkpoint

from mone.model.adapters import Projections
from mone.model.attention import Note
from mone.model.memory import FastWeights
from mone.model.network import Attachments, MoNe, State, Streams
from mone.model.segments import START, Place, Segment, TokenFeatures, together
from mone.model.stacking import Batch, write_layers
from mone.schema.model import PAPER

T = TypeVar("T")
# By layer: its attention's projections, or its residual stream if that attention has not run.
Seen = dict[int, Projections | Tensor]


class Trace(NamedTuple):
    """What the memories saw of S segments, for the extra losses and for `mone inspect`."""

    positions: Tensor  # [S, T]
    inputs: dict[int, Tensor]  # by layer: its normed input, [B, S, T, hidden]
    rates: dict[int, Tensor]  # by layer: [B, S, T, H, 3], and 0 on padding


class StreamCache(Protocol):
    def frozen_streams(
        self, tokens: Tensor, positions: Tensor, attachments: Attachments, writing: bool
    ) -> Streams:
        """Return the inputs of those layers that training does not affect."""


class FastMoNe(MoNe):
    checkpointing = False
    stacks: bool | None = None  # None: except on a CPU, which is faster on what fits its cache
    cache: StreamCache | None = None

    def write(
        self, state: State, context: Tensor, place: Place = START, traces: list[Trace] | None = None
    ) -> State:
        """Like `MoNe.write`. Each batch of segments adds its `Trace` to `traces`."""
        if self.settings.kind != PAPER:
            return super().write(state, context, place)
        segments = self.segments(context, place)
        size = 1 if self.settings.read_while_writing else len(segments)
        for first in range(0, len(segments), size):
            state = self._write_together(state, segments[first : first + size], traces)
        return state

    def run_cached(
        self, tokens: Tensor, positions: Tensor, attachments: Attachments, depth: int, writing: bool
    ) -> Streams:
        """Like `run_layers`, but the cache, if there is one, replaces the frozen layers."""
        known = None
        if self.cache:
            known = self.cache.frozen_streams(tokens, positions, attachments, writing)
        return self.run_layers(tokens, positions, attachments, depth, known)

    def run_layer(self, layer: nn.Module, x: Tensor, **options: object) -> Tensor:
        return self._recomputed(partial(layer, **options), x)

    def _write_together(
        self, state: State, segments: list[Segment], traces: list[Trace] | None
    ) -> State:
        whole = together(segments)
        seen, features = self._run_backbone(state, whole)
        batch = Batch(segments, features, whole.real)
        trace = Trace(whole.positions, inputs={}, rates={})
        written: State = {}
        for layers in self._stacked_layers():
            states = [state[index] for index in layers]
            write = partial(self._write_layers, states, {i: seen[i] for i in layers}, batch)
            states, inputs, rates = self._recomputed(write)
            written.update(zip(layers, states, strict=True))
            trace.inputs.update(zip(layers, inputs, strict=True))
            trace.rates.update(zip(layers, rates, strict=True))
        if traces is not None:
            traces.append(trace)
        return written

    def _run_backbone(self, state: State, whole: Segment) -> tuple[Seen, TokenFeatures]:
        """Run all segments of `whole` as one batch. The results are [B, S, T, ...]."""
        attachments = self.attachments_for_writing(state)
        notes = {index: Note() for index in self.layers}
        if not self.cache:  # which runs the layers on some of the rows
            attachments = {i: each._replace(note=notes.get(i)) for i, each in attachments.items()}
        tokens = whole.window.flatten(0, 1)
        positions = whole.window_positions.repeat(len(whole.window), 1)
        last = self.layers[-1]
        streams = self.run_cached(tokens, positions, attachments, depth=last, writing=True)

        def by_segment(x: Tensor) -> Tensor:
            return whole.without_overlap(x).unflatten(0, whole.window.shape[:2])

        seen: Seen = {}
        for index, note in notes.items():
            if note.projections is None:
                seen[index] = by_segment(streams[index])
            else:
                seen[index] = Projections(*map(by_segment, note.projections))
        return seen, self.features_of(whole, streams[last])

    def _write_layers(
        self, states: list[FastWeights], seen: Seen, batch: Batch
    ) -> tuple[list[FastWeights], list[Tensor], list[Tensor]]:
        """Return each layer's new state, its normed input and its rates."""
        inputs = [self._completed(index, each, batch.features) for index, each in seen.items()]
        states, rates = write_layers(list(map(self.papers_memory, seen)), states, inputs, batch)
        return states, [each.x for each in inputs], rates

    def _completed(
        self, index: int, seen: Projections | Tensor, features: TokenFeatures
    ) -> Projections:
        if isinstance(seen, Tensor):
            return self.projections(index, self.normed(index, seen), features)
        if features.embedded is None:
            return seen
        return seen._replace(v=self.attention(index).project("v_proj", features.embedded))

    def _stacked_layers(self) -> list[list[int]]:
        stacks = self.backbone.device.type != "cpu" if self.stacks is None else self.stacks
        # After calibration, each layer has its own parametrization, so they cannot be stacked.
        if stacks and not is_parametrized(self.memories[self.layers[0]]):
            return [self.layers]
        return [[index] for index in self.layers]

    def _recomputed(self, function: Callable[..., T], *arguments: Tensor) -> T:
        if self.checkpointing and is_grad_enabled():
            return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
        return function(*arguments)
