"""Time whole models against their peers, in turn in one process, with random weights.

Size `tiny` in float32; on a GPU, bfloat16. Exits 1 if a ratio is outside its bound.
"""

import math
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from racing import Races
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoConfig, AutoModelForCausalLM

from common.base.device import mixed_precision
from common.base.measure import clock, peak_bytes
from common.base.products import fast_products
from common.bench import training_step
from common.cli.config import Composer
from common.config.catalog import CONFIGS, options_in
from common.train.hardware import peak_flops, tune_process
from mone.model.fast import FastMoNe
from mone.schema.model import MemoryKeys
from mone.verbs.cost import Meter
from proteus import train
from proteus.bench import DECODED, decoding
from proteus.schema.training import TrainConfig
from proteus.train import sized_tokenizer

SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
TINY = {"hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": 3}
TINY |= {"num_attention_heads": 4, "vocab_size": 257}
DOCUMENT = 700  # tokens, on average


def ours(races: Races, *overrides: str) -> tuple[Any, TrainConfig]:
    config = Composer(TrainConfig).load(overrides)
    return train.build_model(config, sized_tokenizer(config)).to(races.device), config


def step(races: Races, *overrides: str) -> Any:
    model, config = ours(races, *overrides)
    shape = (config.data.micro_batch_size, config.data.context)
    tokens = torch.randint(256, shape, device=races.device)
    return training_step(model, config, tokens, partial(mixed_precision, races.device))


def llama(races: Races, **shape: int) -> Any:
    config = AutoConfig.for_model("llama", tie_word_embeddings=True, **shape)
    return AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").to(races.device)


def blocks(races: Races) -> None:
    for name in ("titans", "comba", "swla", "gated_deltanet", "hope"):
        steps = (step(races, f"model={name}", f"schedule.blocks={count}") for count in (16, 1))
        races.costs(f"A `{name}` step with 16 blocks, against 1", races.typical_pair(*steps), 1.02)


def resets(races: Races) -> None:
    """Each pair of steps has new documents."""
    pairs = 1 + 4 * races.options.rounds
    for name in options_in(CONFIGS / "proteus", "model"):
        keys = (f"model={name}", "data.context=8192", "data.micro_batch_size=1")
        tokens = torch.empty(1, 8192, dtype=torch.long, device=races.device)
        precision = partial(mixed_precision, races.device)
        built = [ours(races, *keys, f"data.reset_documents={on}") for on in (True, False)]
        steps = [training_step(model, config, tokens, precision) for model, config in built]
        times, generator = torch.zeros(pairs, 2), torch.Generator().manual_seed(0)
        for pair in times:
            is_end = torch.rand(tokens.shape, generator=generator) < 1 / DOCUMENT
            text = torch.randint(256, tokens.shape, generator=generator)
            tokens.copy_(text.masked_fill(is_end, built[0][0].config.eos_token_id))
            for side, call in enumerate(steps):
                pair[side] = races.timer(call, races.device)
        races.costs(f"A `{name}` step with resets, against none", times[1:].mean(0).tolist(), 1.3)


def attention(races: Races) -> None:
    peer = llama(races, **TINY)
    optimizer = torch.optim.AdamW(peer.parameters(), fused=True)
    tokens = torch.randint(256, (1, 8192), device=races.device)

    def theirs() -> None:
        with fast_products(races.device, tokens.numel(), TINY["hidden_size"]):  # as ours does
            with mixed_precision(races.device):
                loss = peer(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    comba = step(races, "model=comba", "data.context=8192", "data.micro_batch_size=1")
    races.faster("A `comba` step at 8,192, against Llama's", races.seconds(comba, theirs), least=2)


def products(races: Races) -> None:
    """They differ only on an AMD CPU."""
    if races.on_gpu:
        return
    by_mkl = patch("common.base.products.LEAST_MULTIPLY_ADDS", math.inf)
    wide = ("size=125m", "model.num_hidden_layers=2", "tokenizer=bytes", "data.context=2048")
    for size, *keys in (("size=tiny",), (*wide, "data.micro_batch_size=1")):
        for name in ("titans", "comba"):
            call = step(races, size, *keys, f"model={name}")
            times = races.seconds(call, by_mkl(call))
            races.faster(f"A `{name}` step at `{size}`, against torch's own products", times, 0.9)


def cores(races: Races) -> None:
    if not races.has_two_cores:
        return
    keys = ("model.num_heads=1", "data.context=4096", "data.micro_batch_size=1")
    for name in ("titans", "comba", "gated_deltanet"):
        times = races.on_two_cores_and_one(step(races, f"model={name}", *keys))
        races.faster(f"A `{name}` step with one head, on two cores against one", times, 1.7)


def loop(races: Races) -> None:
    """A bare step runs between any two of the loop's. A time covers ten, and so a logged row."""
    steps = 1 + 40 * races.options.rounds
    settings = ("model=comba", f"trainer.max_steps={steps}", "data.validation_samples=1")
    bare = step(races, *settings)
    times: list[float] = []

    def between_steps(*_: Any) -> None:
        if len(times) % 2 == 0:  # else this is the bare loop's optimizer
            times.append(clock(races.device))
            bare()
            times.append(clock(races.device))

    with (
        tempfile.TemporaryDirectory() as out,
        redirect_stdout(sys.stderr),
        register_optimizer_step_post_hook(between_steps),
    ):
        given = (*settings, f"trainer.accelerator={races.device.type}", f"out={out}")
        train.command(Composer(TrainConfig).load(given))
    in_turn = torch.tensor(times, dtype=torch.float64).diff()[1:].view(-1, 10, 2)
    best = in_turn.mean(1).amin(0).tolist()
    races.faster("A step of `proteus train`, against a bare loop's", best, 0.95)


def decode(races: Races) -> None:
    for name in ("titans", "comba", "swla"):
        model, _ = ours(races, f"model={name}")
        precision = partial(mixed_precision, races.device)
        calls, sizes = zip(*(decoding(model, at, precision) for at in (32768, 100)), strict=True)
        late, early = (1e3 * t / DECODED for t in races.typical_pair(*calls))
        races.costs(f"Decoding `{name}` at position 32,768, against 100", (late, early), 1.1, "ms")
        races.costs("Its state", (sizes[0] / 1e3, sizes[1] / 1e3), 1, "KB")


def decode_against_llama(races: Races) -> None:
    peer, precision = llama(races, **TINY).eval(), partial(mixed_precision, races.device)
    tokens = torch.randint(256, (1, 100), device=races.device)
    with torch.no_grad(), precision():
        cache = peer(tokens, use_cache=True).cache

    @torch.no_grad()
    def theirs() -> None:
        token = tokens[:, -1:]
        with precision():
            for _ in range(DECODED):
                token = peer(token, cache=cache).logits.argmax(-1)
        cache.crop(-DECODED)

    for name in ("titans", "comba", "swla", "gated_deltanet", "deltanet", "retnet", "kda"):
        call, _ = decoding(ours(races, f"model={name}", "schedule.blocks=16")[0], 100, precision)
        times = [1e3 * t / DECODED for t in races.typical_pair(call, theirs)]
        races.faster(f"Decoding `{name}` at position 100, against Llama", times, 1.5, "ms")


def paper_mone(races: Races, **shape: int) -> FastMoNe:
    """SmolLM2-135M's shape, with the memory of the paper's recipe on every layer."""
    settings = MemoryKeys()
    return FastMoNe(llama(races, **SMOLLM2 | shape), settings).to(races.device)


def writing(races: Races) -> None:
    meter = Meter(paper_mone(races), 64, 16)
    segments = torch.randint(256, (4, 1, 512), device=races.device)

    @torch.no_grad()
    def bare() -> None:
        with mixed_precision(races.device):
            for segment in segments:
                meter.model.backbone.model(segment, use_cache=False)

    def with_our_products() -> None:
        with fast_products(races.device, 512, SMOLLM2["hidden_size"]):
            bare()

    write, *floors = races.seconds(meter.task("write", "mone", 2048), bare, with_our_products)
    races.faster("MoNe writing 2,048 tokens, against the bare backbone", (write, floors[0]), 0.65)
    races.faster("The same, if that has our matrix products", (write, floors[1]), 0.55)
    small = Meter(paper_mone(races, num_hidden_layers=1), 1, 1)
    peaks = (peak_bytes(small.task("write", "mone", n), races.device) / 1e6 for n in (131072, 4096))
    races.costs("Peak RAM to write 131,072 tokens, against 4,096", peaks, most=1.01, unit="MB")


def answering(races: Races) -> None:
    """One round, as each takes minutes on a CPU."""
    meter = Meter(paper_mone(races), 64, 16)
    (question,) = races.seconds(meter.task("answer", "mone", 512))
    mone, icl = (
        races.timer(meter.task("total", name, 16384), races.device) for name in ("mone", "icl")
    )
    races.faster("MoNe writing 16,384 tokens and answering, against in context", (mone, icl), 2.3)
    races.faster("A further question, against a first one in context", (question, icl), 10)


def paper(races: Races) -> None:
    """Size 760m, on a GPU alone."""
    if not (peak := peak_flops(races.device, "bf16-mixed")):
        return
    settings = ("size=760m", "activation_checkpointing=false")
    comba, titans = (
        races.seconds(step(races, *settings, f"model={n}"))[0] for n in ("comba", "titans")
    )
    with torch.device("meta"):
        config = Composer(TrainConfig).load([*settings, "model=comba"])
        flops = 8192 * train.build_model(config, sized_tokenizer(config)).flops_per_token(8192)
    races.faster("MFU of a `comba` step at 760m", (comba, flops / peak), 0.4)
    races.costs("A `titans` step at 760m, against `comba`'s", (titans, comba), 2)


if __name__ == "__main__":
    functions = [blocks, resets, attention, products, cores, loop, decode, decode_against_llama]
    functions += [writing, answering, paper]
    everything = {function.__name__: function for function in functions}
    races = Races(__doc__, list(everything), rounds=3)
    tune_process()
    for chosen in races.options.only:
        everything[chosen](races)
    sys.exit(races.missed)
