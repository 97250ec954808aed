"""The cost of a training job, computed without any download."""

from common.base.device import shapes_only
from common.config.values import Values
from common.reproduce.plan import Size
from common.runs.checkpoints import disk_bytes
from proteus.model import ProteusForCausalLM
from proteus.schema.training import TrainConfig
from proteus.schema.verbs import Scale
from proteus.train import build_model, sized_tokenizer

# The sizes that share the paper's recipe, so that a budget may put one in the place of another.
PAPERS_RECIPE = ("1.3b", "760m", "340m", "125m")
_shapes: dict[str, ProteusForCausalLM] = {}


def training_size(config: TrainConfig) -> Size:
    model, data = _shape(config), config.data
    tokens = config.samples * data.context
    flops = tokens * model.flops_per_token(data.context)
    parameters = model.num_parameters()
    disk = disk_bytes(parameters, config.milestones)
    return Size(tokens, flops, disk, parameters, sized_tokenizer(config).vocab_size)


def answering_flops(config: TrainConfig, method: str, length: int) -> float:
    return length * _shape(config).flops_per_token(length) / 3


def _shape(config: TrainConfig) -> ProteusForCausalLM:
    """Building a large model takes a while even on the meta device, so each is built once."""
    key = repr(config.model_dump(exclude={"seed", "out", "optimizer"}))
    if key not in _shapes:
        with shapes_only():
            _shapes[key] = build_model(config, sized_tokenizer(config))
    return _shapes[key]


def smaller(scale: Scale) -> list[Values]:
    """Return the scale's first size alone, and then each smaller one."""
    first = scale.sizes[0]
    sizes = PAPERS_RECIPE[PAPERS_RECIPE.index(first) :] if first in PAPERS_RECIPE else [first]
    return [{"sizes": [size]} for size in sizes]
