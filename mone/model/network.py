"""A frozen backbone with its trained parts."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.utils.checkpoint import checkpoint

from common.data.batches import NO_TOKEN
from mone.model.adapters import PROJECTIONS, Adapters
from mone.model.attention import Attachment, MemoryAttention
from mone.model.lags import centred_words
from mone.model.memory import FastWeights, LayerMemory
from mone.model.settings import MemorySettings
from mone.model.stacking import LayerInput, write_layers

State = dict[int, FastWeights]  # by layer


class Segments(NamedTuple):
    """What the memories saw of some segments."""

    inputs: dict[int, Tensor]  # by layer: its normed input, [B, S, T, hidden]
    positions: Tensor  # [S, T]


class MoNe(nn.Module):
    """A frozen backbone with its adapters and memories.

    Args:
        backbone: a Llama- or Qwen-like causal language model. It is frozen and wrapped in place.
        with_memory: False gives the adapters alone, for the in-context baseline.
    """

    mean_word: Tensor

    def __init__(self, backbone: Any, settings: MemorySettings, with_memory: bool = True) -> None:
        super().__init__()
        self.backbone, self.settings = backbone.requires_grad_(False).eval(), settings
        depth = len(backbone.model.layers)
        self.layers, adapted = settings.layer_indices(depth), settings.adapted_indices(depth)
        if not with_memory:  # the baseline would otherwise have nothing to train
            self.layers = adapted = adapted or self.layers
        self.checkpointing = False
        self.stacks: bool | None = None  # write all layers as one batch; None: except on a CPU
        ends = backbone.config.eos_token_id or 0
        self._opening: int = ends[0] if isinstance(ends, list) else ends  # precedes a text
        # Replaces the frozen layers' forward pass: see `ActivationCache`.
        self.segment_cache: Callable[..., dict[int, Tensor]] | None = None
        mean_word = backbone.model.embed_tokens.weight.mean(0) if settings.key_lags else None
        self.register_buffer("mean_word", mean_word, persistent=False)
        self.adapters: Any = nn.ModuleDict()
        self.memories: Any = nn.ModuleDict()
        for index in sorted({*self.layers, *adapted}):
            layer, names = backbone.model.layers[index], PROJECTIONS if index in adapted else ()
            self.adapters[str(index)] = Adapters(layer.self_attn, settings, names)
            layer.self_attn = MemoryAttention(layer.self_attn)
        # After all adapters, so that those start alike with and without a memory.
        for index in self.layers if with_memory else ():
            attention = backbone.model.layers[index].self_attn.frozen
            self.memories[str(index)] = LayerMemory(attention, settings)

    def trained_tensors(self) -> dict[str, Tensor]:
        return {k: v for k, v in self.state_dict().items() if not k.startswith("backbone.")}

    def trained_layers(self) -> list[int]:
        """Return the layers that have a memory, or adapters that train."""
        return [
            int(key)
            for key, adapters in self.adapters.items()
            if key in self.memories or any(each.requires_grad for each in adapters.parameters())
        ]

    def frozen_depth(self, writing: bool) -> int:
        """Return how many layers a segment or a question passes before training affects it."""
        if not writing:
            return self.trained_layers()[0]
        adapted = [i for i in self.trained_layers() if self.adapters[str(i)].up]
        last = self.layers[0 if self.settings.read_while_writing else -1]
        return min([last, *(adapted if self.settings.adapt_while_writing else ())])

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
        attachments = {int(key): Attachment(each, None) for key, each in self.adapters.items()}
        for index, fast in (state or {}).items():
            memory = self.memories[str(index)]
            read = partial(memory.read, fast.weights)
            adapters, earlier = attachments[index].adapters, self.settings.earlier_entries
            attachments[index] = Attachment(adapters, read, memory.entries, earlier)
        return attachments

    def words(self, tokens: Tensor, real: Tensor | None = None) -> Tensor | None:
        """Return what lagged heads are addressed by: the centred embeddings, zero on padding."""
        if not self.settings.key_lags:
            return None
        return centred_words(self.backbone.model.embed_tokens, self.mean_word, tokens, real)

    def embedded(self, tokens: Tensor) -> Tensor | None:
        """Return what the values are computed from with `token_values`."""
        if not self.settings.token_values:
            return None
        x = self.backbone.model.embed_tokens(tokens)
        return F.rms_norm(x, x.shape[-1:])

    def write(
        self,
        state: State,
        context: Tensor,
        written: Tensor | int = 0,
        before: int = 0,
        seen: list[Segments] | None = None,
        lead: Tensor | None = None,
    ) -> tuple[State, Tensor]:
        """Write `context` [B, N], padded on the right with `NO_TOKEN`, as new segments.

        Args:
            written: the tokens written before, from which positions go on if they are not local.
            before: the segments written before, from which `memory.blocks` go on opening.
            seen: a list to which the memories' inputs are added.
            lead: see `windows`.

        Returns:
            The new state, and each row's mean log rate [B].
        """
        windows = self.windows(context, lead)
        size = windows.shape[2] - self.settings.overlap
        positions = torch.arange(windows.shape[1] * size, device=context.device).view(-1, size)
        positions = positions % size if self.settings.local_positions else positions + written
        # Segments that do not read the memory are independent, and run as one batch.
        together = 1 if self.settings.read_while_writing else len(positions)
        groups = windows.split(together, 1)
        total = context.new_zeros(len(context), dtype=torch.float32)
        for group, group_positions in zip(groups, positions.split(together), strict=True):
            state, log_rates = self._write_segments(state, group, group_positions, before, seen)
            total, before = total + log_rates, before + group.shape[1]
        return state, total / (len(self.layers) * (context != NO_TOKEN).sum(1).clamp(min=1))

    def windows(self, context: Tensor, lead: Tensor | None = None) -> Tensor:
        """Return each segment after the `overlap` tokens that precede it, [B, S, overlap + T].

        Args:
            lead: [B, overlap], what precedes `context`. None begins a text.
        """
        size, overlap = min(self.settings.segment, context.shape[1]), self.settings.overlap
        if lead is None:
            lead = self.first_lead(len(context), context.device).to(context.dtype)
        padded = F.pad(context, (0, -context.shape[1] % size), value=NO_TOKEN)
        return torch.cat([lead, padded], 1).unfold(1, overlap + size, size)

    def first_lead(self, batch: int, device: torch.device) -> Tensor:
        """Return what stands before the first segment of a text, [B, overlap]."""
        return torch.full((batch, self.settings.overlap), self._opening, device=device)

    def hidden_states(self, tokens: Tensor, state: State | None, first: Tensor | int = 0) -> Tensor:
        """Run whole sequences [B, T], padded on the right, whose positions begin at `first`."""
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None] + first
        return self.ask(tokens, positions, state)[0]

    def ask(
        self, tokens: Tensor, positions: Tensor, state: State | None, early_exit: bool = False
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Return the last hidden states, and the input of each wrapped layer.

        Args:
            tokens: [B, T]. Where the padding is `NO_TOKEN`, a cache leaves it out.
            early_exit: take the last memory layer's attention for the last hidden state.
        """
        decoder, attachments = self.backbone.model, self.attachments(state)
        depth = self.layers[-1] if early_exit else len(decoder.layers)
        inputs = self.run_cached(tokens, positions, attachments, depth, writing=False)
        x = inputs[depth]
        if early_exit:
            layer, rotary = decoder.layers[depth], decoder.rotary_emb(x, positions)
            x, _ = layer.self_attn(layer.input_layernorm(x), rotary, attachment=attachments[depth])
        return decoder.norm(x), inputs

    def run_layers(
        self,
        tokens: Tensor,
        positions: Tensor,
        attachments: dict[int, Attachment],
        depth: int,
        known: dict[int, Tensor] | None = None,
    ) -> dict[int, Tensor]:
        """Run the first `depth` layers. Return the input of each wrapped one, and of the next.

        Args:
            known: the inputs of some layers, from the last of which the run goes on.
        """
        decoder, inputs = self.backbone.model, dict(known or {})
        first = max(inputs, default=0)
        x = inputs[first] if inputs else decoder.embed_tokens(tokens)
        rotary, words = decoder.rotary_emb(x, positions), self.words(tokens)
        for index, layer in enumerate(decoder.layers[first:depth], first):
            extra: dict[str, Any] = {}
            if str(index) in self.adapters:
                inputs[index], extra = x, {"attachment": attachments.get(index), "words": words}
            x = self._maybe_recomputed(partial(layer, position_embeddings=rotary, **extra), x)
        return inputs | {depth: x}

    def run_cached(
        self,
        tokens: Tensor,
        positions: Tensor,
        attachments: dict[int, Attachment],
        depth: int,
        writing: bool,
    ) -> dict[int, Tensor]:
        """Like `run_layers`, but `segment_cache`, if there is one, replaces the frozen layers."""
        known = None
        if self.segment_cache and (frozen := self.frozen_depth(writing)):
            run = partial(self.run_layers, attachments=attachments, depth=frozen)
            layers = [*(index for index in self.layers if index < frozen), frozen]
            known = self.segment_cache(run, tokens, positions.expand_as(tokens), layers)
        return self.run_layers(tokens.clamp(min=0), positions, attachments, depth, known)

    def _write_segments(
        self,
        state: State,
        windows: Tensor,
        positions: Tensor,
        before: int,
        seen: list[Segments] | None,
    ) -> tuple[State, Tensor]:
        """windows [B, S, overlap + T], positions [S, T]."""
        (batch, count, width), overlap = windows.shape, self.settings.overlap
        attachments = {}
        if self.settings.adapt_while_writing:
            attachments = self.attachments(state if self.settings.read_while_writing else None)
        # A layer's attention has already computed what its memory is written from.
        noted: dict[int, dict[str, Tensor]] = {index: {} for index in self.layers}
        if not self.segment_cache:  # which runs the layers on some of the rows
            attachments = {i: own._replace(noted=noted.get(i)) for i, own in attachments.items()}
        places = (positions[:, :1] + torch.arange(width, device=windows.device)).repeat(batch, 1)
        # Nothing past the input of the last memory layer is needed.
        streams = self.run_cached(windows.flatten(0, 1), places, attachments, self.layers[-1], True)
        real, tokens = windows[..., overlap:] != NO_TOKEN, windows[..., overlap:].clamp(min=0)
        shared = {"real": real, "live": real.any(2), "before": before, "words": self.words(tokens)}
        shared["rotary"] = self.backbone.model.rotary_emb(streams[self.layers[-1]], positions)
        shared["embedded"] = embedded = self.embedded(tokens)

        def input_of(index: int, known: dict[str, Tensor]) -> LayerInput:
            layer = self.backbone.model.layers[index]
            project = partial(self.adapters[str(index)], layer.self_attn.frozen)
            own = {name: x[:, overlap:].unflatten(0, (batch, count)) for name, x in known.items()}
            x = own["x"] if "x" in own else layer.input_layernorm(own["stream"])
            k = own["k"] if "k" in own else project("k_proj", x)
            if embedded is not None:
                return LayerInput(state[index], x, k, project("v_proj", embedded))
            return LayerInput(state[index], x, k, own["v"] if "v" in own else project("v_proj", x))

        def write(known: dict[int, dict[str, Tensor]]) -> tuple[State, Tensor, dict[int, Tensor]]:
            inputs = {index: input_of(index, own) for index, own in known.items()}
            memories = [self.memories[str(index)] for index in known]
            states, log_rates = write_layers(memories, list(inputs.values()), **shared)
            normed = {index: own.x for index, own in inputs.items()}
            return dict(zip(known, states, strict=True)), log_rates, normed

        written: State = {}
        normed: dict[int, Tensor] = {}
        log_rates = []
        for group in self._written_together():
            # Copied, as recomputing a layer notes its tensors again.
            known = {index: dict(noted[index]) or {"stream": streams[index]} for index in group}
            states, its_rates, its_inputs = self._maybe_recomputed(partial(write, known))
            written |= states
            normed |= its_inputs
            log_rates.append(its_rates)
        if seen is not None:
            seen.append(Segments(normed, positions))
        return written, torch.stack(log_rates).sum(0)

    def _written_together(self) -> list[list[int]]:
        """A CPU is faster on one layer's tensors, which fit its cache."""
        stacks = self.backbone.device.type != "cpu" if self.stacks is None else self.stacks
        # After calibration, each layer has its own parametrization, so they cannot be stacked.
        if stacks and not is_parametrized(self.memories[str(self.layers[0])]):
            return [self.layers]
        return [[index] for index in self.layers]

    def _maybe_recomputed(self, function: Callable[..., Any], *arguments: Tensor) -> Any:
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
        return function(*arguments)
