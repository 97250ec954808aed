"""A frozen backbone with its trained parts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from common.data.batches import NO_TOKEN
from mone.model.attention import Attachment, MemoryAttention
from mone.model.memory import Adapters, FastWeights, LayerMemory
from mone.model.settings import MemorySettings

State = dict[int, FastWeights]  # by layer


class MoNe(nn.Module):
    """Args:
    backbone: a Llama- or Qwen-like causal language model. It is frozen and wrapped in place.
    with_memory: False gives the adapters alone, for the in-context baseline.
    """

    mean_word: Tensor

    def __init__(self, backbone: Any, settings: MemorySettings, with_memory: bool = True) -> None:
        super().__init__()
        self.backbone, self.settings = backbone.requires_grad_(False).eval(), settings
        self.layers = settings.layer_indices(len(backbone.model.layers))
        self.checkpointing = False
        mean_word = backbone.model.embed_tokens.weight.mean(0) if settings.key_lags else None
        self.register_buffer("mean_word", mean_word, persistent=False)
        self.adapters: Any = nn.ModuleDict()
        self.memories: Any = nn.ModuleDict()
        for index in self.layers:
            layer = backbone.model.layers[index]
            self.adapters[str(index)] = Adapters(layer.self_attn, settings)
            layer.self_attn = MemoryAttention(layer.self_attn)
        # After all adapters, so that those start alike with and without a memory.
        for index in self.layers if with_memory else ():
            attention = backbone.model.layers[index].self_attn.frozen
            self.memories[str(index)] = LayerMemory(attention, settings)

    def trained_tensors(self) -> dict[str, Tensor]:
        return {k: v for k, v in self.state_dict().items() if not k.startswith("backbone.")}

    @torch.no_grad()
    def standardize(self, tokens: Tensor) -> None:
        """Fit each memory's scales and shifts to the typical `tokens` [B, T]."""
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        inputs = self.run_layers(tokens, positions, {}, self.layers[-1])
        for index, memory in self.memories.items():
            layer = self.backbone.model.layers[int(index)]
            x, frozen = (
                layer.input_layernorm(inputs[int(index)]).flatten(0, 1),
                layer.self_attn.frozen,
            )
            memory.standardize(frozen.q_proj(x), frozen.k_proj(x))

    def unwritten(self, batch: int = 1) -> State:
        return {int(index): memory.unwritten(batch) for index, memory in self.memories.items()}

    def attachments(self, state: State | None) -> dict[int, Attachment]:
        """Return the adapters, with reads of `state` if there is one."""
        return {
            index: Attachment(
                self.adapters[str(index)],
                partial(self.memories[str(index)].read, state[index].weights) if state else None,
            )
            for index in self.layers
        }

    def words(self, tokens: Tensor, real: Tensor | None = None) -> Tensor | None:
        """Return what lagged heads are addressed by: the centred embeddings, zero on padding."""
        if not self.settings.key_lags:
            return None
        centred = self.backbone.model.embed_tokens(tokens) - self.mean_word
        return centred if real is None else centred * real[..., None]

    def write(
        self, state: State, context: Tensor, written: Tensor | int = 0, before: int = 0
    ) -> tuple[State, Tensor]:
        """Write `context` [B, N], padded on the right with `NO_TOKEN`, as new segments.

        Args:
            written: the tokens written before, from which positions go on if they are not local.
            before: the segments written before, from which `memory.blocks` go on opening.

        Returns:
            The new state, and each row's mean log rate [B].
        """
        size = min(self.settings.segment, context.shape[1])
        segments = F.pad(context, (0, -context.shape[1] % size), value=NO_TOKEN)
        positions = torch.arange(segments.shape[1], device=context.device).view(-1, size)
        positions = positions % size if self.settings.local_positions else positions + written
        # Segments that do not read the memory are independent, and run as one batch.
        together = 1 if self.settings.read_while_writing else len(positions)
        groups = segments.unflatten(1, (-1, size)).split(together, 1)
        total = context.new_zeros(len(context), dtype=torch.float32)
        for group, group_positions in zip(groups, positions.split(together), strict=True):
            state, log_rates = self._write_segments(state, group, group_positions, before)
            total, before = total + log_rates, before + group.shape[1]
        return state, total / (len(self.layers) * (context != NO_TOKEN).sum(1).clamp(min=1))

    def hidden_states(self, tokens: Tensor, state: State | None, first: Tensor | int = 0) -> Tensor:
        """Run whole sequences [B, T], padded on the right, whose positions begin at `first`."""
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None] + first
        depth = len(self.backbone.model.layers)
        hidden = self.run_layers(tokens, positions, self.attachments(state), depth)[depth]
        return self.backbone.model.norm(hidden)

    def run_layers(
        self, tokens: Tensor, positions: Tensor, attachments: dict[int, Attachment], depth: int
    ) -> dict[int, Tensor]:
        """Run the first `depth` layers. Return the input of each memory layer, and of the next."""
        decoder, inputs = self.backbone.model, {}
        x = decoder.embed_tokens(tokens)
        rotary, words = decoder.rotary_emb(x, positions), self.words(tokens)
        for index, layer in enumerate(decoder.layers[:depth]):
            extra: dict[str, Any] = {}
            if index in self.layers:
                inputs[index], extra = x, {"attachment": attachments.get(index), "words": words}
            x = self._maybe_recomputed(partial(layer, position_embeddings=rotary, **extra), x)
        return inputs | {depth: x}

    def _write_segments(
        self, state: State, segments: Tensor, positions: Tensor, before: int
    ) -> tuple[State, Tensor]:
        """segments [B, S, T], positions [S, T]."""
        real = segments != NO_TOKEN
        # On the CPU, so that a GPU is waited for once. Counting FLOPs has shapes alone.
        live = (
            torch.ones(real.shape[:2], device="cpu").bool() if real.is_meta else real.any(2).cpu()
        )
        rows, columns = live.nonzero(as_tuple=True)
        attachments = {}
        if self.settings.read_while_writing:
            attachments = self.attachments(
                {index: FastWeights(*(x[rows] for x in fast)) for index, fast in state.items()}
            )
        elif self.settings.adapt_while_writing:
            attachments = self.attachments(None)
        tokens = segments[rows, columns].clamp(min=0)
        # Nothing past the input of the last memory layer is needed.
        inputs = self.run_layers(tokens, positions[columns], attachments, self.layers[-1])

        def write_layer(index: int, x: Tensor, *fast: Tensor) -> tuple[FastWeights, Tensor]:
            layer, adapters = self.backbone.model.layers[index], self.adapters[str(index)]
            x = layer.input_layernorm(x)
            projected = [adapters(layer.self_attn.frozen, name, x) for name in ("k_proj", "v_proj")]
            spread = (
                t.new_zeros(*real.shape, t.shape[-1]).index_put((rows, columns), t)
                for t in (x, *projected, self.words(tokens))
                if t is not None
            )
            memory = self.memories[str(index)]
            return memory.write(FastWeights(*fast), real, live, *spread, before=before)

        results = {
            index: self._maybe_recomputed(partial(write_layer, index), inputs[index], *state[index])
            for index in self.layers
        }
        log_rates = torch.stack([result[1] for result in results.values()]).sum(0)
        return {index: result[0] for index, result in results.items()}, log_rates

    def _maybe_recomputed(self, function: Callable[..., Any], *arguments: Tensor) -> Any:
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
        return function(*arguments)
