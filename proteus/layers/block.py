"""One layer of the stack: a mixer, then its MLPs."""

import copy
import inspect
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from common.base.plugins import call, find_subclass
from common.base.schedule import Schedule
from common.errors import UserError
from proteus.config import ProteusConfig
from proteus.layers import fla, rules
from proteus.layers.attention import Attention, WindowAttention
from proteus.layers.feedforward import MLP
from proteus.layers.mag import TitansMAGMixer
from proteus.layers.mixer import Mixer, Tokens
from proteus.layers.packing import Samples, mix_apart
from proteus.layers.parts import RMSNorm
from proteus.layers.recurrent import RecurrentMixer

MIXERS: dict[str, type[Mixer]] = {
    "titans": rules.TitansMixer,
    "titans_mag": TitansMAGMixer,
    "titans_v1": rules.TitansV1Mixer,
    "comba": rules.CombaMixer,
    "swla": rules.SWLAMixer,
    "retnet": rules.RetNetMixer,
    "deltanet": rules.DeltaNetMixer,
    "gated_deltanet": rules.GatedDeltaNetMixer,
    "kda": rules.KDAMixer,
    "fla_deltanet": fla.FlaDeltaNetMixer,
    "fla_gated_deltanet": fla.FlaGatedDeltaNetMixer,
    "fla_comba": fla.FlaCombaMixer,
    "attention": Attention,
    "window": WindowAttention,
}


class Block(GradientCheckpointingLayer):
    def __init__(self, config: ProteusConfig, index: int = 0) -> None:
        super().__init__()
        assert config.intermediate_size is not None
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mixer = build_mixer(config, index)
        schedule = config.schedule or {}
        if schedule.get("name") == "learned" and isinstance(self.mixer, RecurrentMixer):
            self.mixer.learn_openings(Schedule(**schedule))
        count = len(config.periods or [1])
        width = max(1, config.intermediate_size // count)
        self.mlps = nn.ModuleList(MLP(config, width) for _ in range(count))
        self._body: Callable[..., tuple[Tensor, Any]] = Block._mix_and_feed

    def forward(
        self, x: Tensor, tokens: Tokens, state: Any, samples: Samples | None = None
    ) -> tuple[Tensor, Any]:
        """`samples` are those of a packed batch, which leaves no state."""
        return self._body(self, x, tokens, state, samples)

    def compile(self, *arguments: Any, **options: Any) -> None:
        """Compile what transformers' checkpoint wraps: it cannot be traced over a graph break."""
        self._body = torch.compile(Block._mix_and_feed, *arguments, **options)

    def __getstate__(self) -> dict[str, Any]:
        """As with any compiled module, a copy is not compiled."""
        return super().__getstate__() | {"_body": Block._mix_and_feed}

    def _mix_and_feed(
        self, x: Tensor, tokens: Tokens, state: Any, samples: Samples | None
    ) -> tuple[Tensor, Any]:
        if samples is None:
            mixed, state = self.mixer(self.norm(x), tokens, state)
        else:
            mixed = mix_apart(self.mixer, self.norm(x), samples, tokens.schedule)
        x = x + mixed
        for mlp in self.mlps:
            x = mlp(x)
        return x, state


def build_mixer(config: ProteusConfig, index: int = 0) -> Mixer:
    """Return the mixer of layer `index`."""
    name, options = config.mixers[index % len(config.mixers)], config.mixer_options or {}
    # Only `mixer` is checked before a saved file may import it.
    if name not in MIXERS and name != config.mixer:
        raise UserError(
            f"model.pattern names {name}, which is not a built-in mixer.",
            f"Choose from: {', '.join(MIXERS)}. Give one of your own as model.mixer too.",
        )
    mixer = find_subclass("mixer", name, MIXERS, Mixer)
    if name != config.mixer:
        options = {k: v for k, v in options.items() if k in inspect.signature(mixer).parameters}
    return call("model", mixer, options, config)


def matched_mlp_width(config: ProteusConfig) -> int:
    """Return the MLP width that brings a layer to 12 x hidden² parameters, as Llama's has.

    In a hybrid that is the mean over layers. A wider memory (`memory_expansion`) comes on top, so
    that it changes nothing else.
    """
    plain = copy.copy(config)
    plain.memory_expansion = 1
    with torch.device("meta"):
        mixers = [build_mixer(plain, index) for index in range(len(config.mixers))]
    counts = [sum(parameter.numel() for parameter in mixer.parameters()) for mixer in mixers]
    used = fmean(counts[index % len(counts)] for index in range(config.num_hidden_layers))
    hidden = config.hidden_size
    # Matrix units want multiples of 64, for each MLP of a chain; a small model needs finer steps.
    unit = len(config.periods or [1]) * (64 if hidden >= 512 else 8)
    return unit * max(1, round(max(hidden, (12 * hidden**2 - used) / (3 * hidden)) / unit))
