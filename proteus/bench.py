"""`proteus bench`: the time and memory of a model's op, training step and decoding."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial

import torch

from common.base.device import gpu_memory
from common.bench import Bench, Timed, training_step
from common.train.footprint import Footprint, require_room
from common.train.parallelize import parallelize
from common.train.sizing import Sizing, choose_sizing, shape_of
from proteus.config import require_used
from proteus.footprint import activation_bytes
from proteus.model import ProteusForCausalLM
from proteus.schema.training import BenchConfig
from proteus.train import Hooks, build_model, sized_tokenizer
from proteus.workloads import OPS, Workload

DECODED = 16  # tokens per timing


def command(config: BenchConfig) -> None:
    bench, batch = Bench(config, ("op", "step", "decode")), config.data.micro_batch_size
    require_used(config.model)
    if config.has_auto_sizing and (capacity := gpu_memory(bench.device)):
        batch, checkpointing = sizing = fit_step(config, max(bench.lengths), capacity, bench.mixed)
        config = config.replace(activation_checkpointing=checkpointing)
        print(f"A step has {sizing.describe()}.", file=sys.stderr)
    bench.run(_cases(config, bench, batch))


def fit_step(config: BenchConfig, length: int, capacity: int, mixed: bool) -> Sizing:
    """Return what `train` would choose on one device of `capacity` bytes."""

    shape = partial(shape_of, Hooks(config), sized_tokenizer(config))

    def needed(sizing: Sizing) -> int:
        model = shape(sizing.activation_checkpointing)
        activations = activation_bytes(model, sizing.micro_batch_size, length, mixed)
        return sum(Footprint.of(model, 1, activations))

    return choose_sizing(
        config, config.data.batch_size, capacity, needed, shape(False).filling_batch()
    )


def _cases(config: BenchConfig, bench: Bench, batch: int) -> Iterator[Timed]:
    tokenizer, blocks = sized_tokenizer(config), config.schedule.blocks
    with torch.device("meta"):
        shape = build_model(config, tokenizer)
    require_room(shape, 1, batch * max(bench.lengths), bench.device)
    model = parallelize(build_model(config, tokenizer).to(bench.device), compile=config.compile)
    weights, own = Footprint.of(shape, 1, 0), model.config
    for length in bench.lengths:
        if "op" in bench.what and own.mixer in OPS and own.mixer in own.mixers:
            dtype = torch.bfloat16 if bench.mixed else torch.float32
            load = Workload(
                length, own.num_heads, own.head_dim, batch, bench.device, dtype, own.value_dim
            )
            run = load.both_passes(load.forward(own.mixer, blocks, own.kernel))
            yield Timed(f"{config.model.name} op", length, batch * length, run)
        if "step" in bench.what:
            tokens = torch.randint(own.vocab_size, (batch, length), device=bench.device)
            step = training_step(model, config, tokens, bench.autocast)
            held, flops = weights.weights + weights.optimizer, model.flops_per_token(length)
            yield Timed("training step", length, batch * length, step, held, flops)
        if "decode" in bench.what:
            decode, state = decoding(model, length, bench.autocast)
            yield Timed("decoding", length, DECODED, decode, weights.weights + state)


def decoding(
    model: ProteusForCausalLM, position: int, autocast: Callable[[], AbstractContextManager[object]]
) -> tuple[Callable[[], None], int]:
    """Return a call that decodes from `position` on, and the bytes of the cache there."""
    tokens = torch.randint(model.config.vocab_size, (1, position), device=model.device)
    with torch.no_grad(), autocast():
        cache = model.eval()(tokens, use_cache=True, logits_to_keep=1).cache

    @torch.no_grad()
    def decode() -> None:
        own, token = copy.copy(cache), tokens[:, -1:]
        with autocast():
            for _ in range(DECODED):
                token = model(token, cache=own).logits.argmax(-1)

    return decode, cache.nbytes
