"""MoNe: a frozen backbone with a memory in its layers.

    writing     Each segment runs through the backbone alone, and reads what earlier ones wrote.
                Every layer then updates its fast weights from its own input.
    answering   The question runs through the backbone without the context, and reads the memories.

A layer reads by attending to its memory entries too: see `MemoryAttention`. This file is the plain
loop. The commands run its subclass `FastMoNe`, which the tests hold to the same results.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mone.model.adapters import PROJECTIONS, AdaptedAttention, Adapters, Projections
from mone.model.attention import Attachment, MemoryAttention
from mone.model.by_layer import ByLayer
from mone.model.kind import AttendedMemory, LayerState, MemoryKind
from mone.model.kinds import build_memory
from mone.model.memory import LayerMemory
from mone.model.segments import START, Place, Segment, TokenFeatures, split
from mone.model.slots.memory import Slots
from mone.model.variants import Embeddings
from mone.schema.model import MemoryKeys

State = dict[int, LayerState]  # by layer
Streams = dict[int, Tensor]  # by layer: the residual stream that enters it, [B, T, hidden]
Attachments = dict[int, Attachment]


class MoNe(nn.Module):
    """A frozen backbone with its adapters and memories.

    Args:
        backbone: a Llama- or Qwen-like causal language model. It is frozen and wrapped in place.
        with_memory: False gives the adapters alone, for the in-context baseline.
    """

    def __init__(self, backbone: Any, settings: MemoryKeys, with_memory: bool = True) -> None:
        super().__init__()
        self.backbone = backbone.requires_grad_(False).eval()
        self.settings = settings
        self.embeddings = Embeddings(backbone.model.embed_tokens, settings)
        layers = backbone.model.layers
        self.layers = settings.layer_indices(len(layers))
        adapted = settings.adapted_indices(len(layers))
        if not with_memory:  # the baseline would otherwise have nothing to train
            self.layers = adapted = adapted or self.layers
        # LoRA on the backbone's own attention. By default these are empty: a memory has its own.
        self.adapters = ByLayer[Adapters]()
        for index in sorted({*self.layers, *adapted}):
            self.adapters[index] = Adapters(settings)
            if index in adapted:
                self.adapters[index].adapt(layers[index].self_attn, PROJECTIONS)
            layers[index].self_attn = MemoryAttention(layers[index].self_attn)
        # After all adapters, so that those start alike with and without a memory.
        self.memories = ByLayer[MemoryKind]()
        for index in self.layers if with_memory else ():
            self.memories[index] = build_memory(self.attention(index).frozen, settings)

    @property
    def slots(self) -> Slots | None:
        """The memory, if it is of the kind that answers by itself: see `answering`."""
        return next((each for each in self.memories.values() if isinstance(each, Slots)), None)

    def papers_memory(self, index: int) -> LayerMemory:
        """Return a layer's memory, to code that only runs with `memory.kind=paper`."""
        memory = self.memories[index]
        assert isinstance(memory, LayerMemory)
        return memory

    def unwritten(self, batch: int = 1) -> State:
        return {index: self.memories[index].unwritten(batch) for index in self.memories.indices()}

    def write(self, state: State, context: Tensor, place: Place = START) -> State:
        """Return `state` after `context` [B, N], which is padded on the right with `NO_TOKEN`."""
        for segment in self.segments(context, place):
            state = self.write_segment(state, segment)
        return state

    def write_segment(self, state: State, segment: Segment) -> State:
        last = self.layers[-1]  # nothing past its input is needed
        attachments = self.attachments_for_writing(state)
        streams = self.run_layers(segment.window, segment.window_positions, attachments, depth=last)
        features = self.features_of(segment, streams[last])
        written = {}
        for index in self.layers:
            x = self.normed(index, segment.without_overlap(streams[index]))
            seen = self.projections(index, x, features)
            written[index] = self.memories[index].write_segment(
                state[index], seen, features, segment
            )
        return written

    def hidden_states(self, tokens: Tensor, state: State | None, first: Tensor | int = 0) -> Tensor:
        """Return the last hidden states of `tokens` [B, T], whose positions begin at `first`."""
        positions = first + torch.arange(tokens.shape[1], device=tokens.device)[None]
        depth = len(self.backbone.model.layers)
        streams = self.run_layers(tokens, positions, self.attachments(state), depth)
        return self.backbone.model.norm(streams[depth])

    def attachments(self, state: State | None) -> Attachments:
        """Return what each layer's attention uses: its adapters, and its memory in `state`."""
        attachments = {index: Attachment(self.adapters[index]) for index in self.adapters.indices()}
        for index, own in (state or {}).items():
            if isinstance(memory := self.memories[index], AttendedMemory):
                attachments[index] = Attachment(self.adapters[index], memory, own)
        return attachments

    def attachments_for_writing(self, state: State) -> Attachments:
        if not self.settings.adapt_while_writing:
            return {}
        return self.attachments(state if self.settings.read_while_writing else None)

    def run_layers(
        self,
        tokens: Tensor,
        positions: Tensor,
        attachments: Attachments,
        depth: int,
        known: Streams | None = None,
    ) -> Streams:
        """Run the first `depth` layers. Return the input of each wrapped one, and of the next.

        Args:
            known: the inputs of some layers, from the last of which the run goes on.
        """
        decoder = self.backbone.model
        tokens = tokens.clamp(min=0)  # no real token sees the padding
        streams = dict(known or {})
        first = max(streams, default=0)
        x = streams[first] if streams else decoder.embed_tokens(tokens)
        rotary = decoder.rotary_emb(x, positions)
        words = self.embeddings.words(tokens)
        for index, layer in enumerate(decoder.layers[first:depth], first):
            options = {"position_embeddings": rotary}
            if index in self.adapters:
                streams[index] = x
                options |= {"attachment": attachments.get(index), "words": words}
            x = self.run_layer(layer, x, **options)
        return streams | {depth: x}

    def run_layer(self, layer: nn.Module, x: Tensor, **options: object) -> Tensor:
        return layer(x, **options)

    def segments(self, context: Tensor, place: Place = START) -> list[Segment]:
        return split(context, place, self.settings, self.backbone)

    def features_of(self, segment: Segment, stream: Tensor) -> TokenFeatures:
        """`stream` gives the rotary embedding its dtype and device."""
        cos, sin = self.backbone.model.rotary_emb(stream, segment.positions)
        words = self.embeddings.words(segment.tokens)
        return TokenFeatures(cos, sin, words, embedded=self.embeddings.normed(segment.tokens))

    def projections(self, index: int, x: Tensor, features: TokenFeatures) -> Projections:
        k = self.attention(index).project("k_proj", x)
        v = self.attention(index).project("v_proj", features.value_input(x))
        return Projections(x, k, v)

    def attention(self, index: int) -> AdaptedAttention:
        frozen = self.backbone.model.layers[index].self_attn.frozen
        return AdaptedAttention(frozen, self.adapters[index])

    def normed(self, index: int, stream: Tensor) -> Tensor:
        return self.backbone.model.layers[index].input_layernorm(stream)

    def trained_layers(self) -> list[int]:
        """Return the layers that have a memory, or adapters that train."""
        return [
            int(key)
            for key, adapters in self.adapters.items()
            if key in self.memories or any(each.requires_grad for each in adapters.parameters())
        ]

    def trained_tensors(self) -> dict[str, Tensor]:
        return {k: v for k, v in self.state_dict().items() if not k.startswith("backbone.")}
