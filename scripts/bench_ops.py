"""Time the ops against their peers, forward and backward, in turn in one process.

Batch 1 and 4 heads of 64 in float32; on a GPU, the 24 heads of size 760m in bfloat16. A peer that
is not installed is left out. Exits 1 if a ratio is outside its bound.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial

import torch
from racing import Races
from torch import Tensor

from common.base.measure import peak_bytes
from proteus.workloads import CHUNK, HIDDEN_RATIO, OPS, Workload

Forward = Callable[[], Tensor]


def gated_delta_rule(load: Workload) -> Forward:
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    peer = inspect.unwrap(torch_chunk_gated_delta_rule)  # the torch form, whatever is installed
    return lambda: peer(load.q, load.k, load.v, load.log_decay, load.gate)[0]


def simple_gla(load: Workload) -> Forward:
    from fla.ops.simple_gla.naive import naive_chunk_simple_gla

    return lambda: naive_chunk_simple_gla(load.q, load.k, load.v, load.log_decay)[0].contiguous()


def neural_memory(load: Workload) -> Forward:
    from titans_pytorch import MemoryMLP, NeuralMemory

    # `batch_size` is how often it moves the weights that gradients are taken at, as `chunk` is.
    peer = NeuralMemory(
        dim=load.heads * load.dim,
        dim_head=load.dim,
        heads=load.heads,
        chunk_size=CHUNK,
        batch_size=CHUNK,
        model=MemoryMLP(load.dim, depth=2, expansion_factor=HIDDEN_RATIO),
    ).to(load.v)
    return lambda: peer(load.v.flatten(2))[0]


PEERS = [
    ("transformers' gated delta rule", gated_delta_rule, ("comba", "gated_deltanet"), 8192, 4),
    ("fla's naive_chunk_simple_gla", simple_gla, ("swla", "retnet"), 8192, 4),
    ("titans-pytorch", neural_memory, ("titans",), 2048, 25),
]


def workload(races: Races, length: int) -> Workload:
    on_gpu = (
        Workload(length, 24, device=races.device, dtype=torch.bfloat16) if races.on_gpu else None
    )
    return on_gpu or Workload(length)


def megabytes(races: Races, function: Callable[[], None]) -> float:
    return peak_bytes(function, races.device) / 1e6


def peers(races: Races) -> None:
    for peer, build, names, length, target in PEERS:
        load = workload(races, length)
        try:
            theirs = load.both_passes(build(load))
        except ImportError as error:
            print(f"{peer} is left out: {error}", file=sys.stderr)
            continue
        ours = [load.both_passes(load.forward(name)) for name in names]
        baseline, *times = races.seconds(theirs, *ours)
        for name, seconds in zip(names, times, strict=True):
            races.faster(f"`{name}` at {length:,}, against {peer}", (seconds, baseline), target)
        if build is neural_memory:
            memory = (megabytes(races, function) for function in (ours[0], theirs))
            races.costs(f"Its memory, against {peer}'s", memory, most=0.1, unit="MB")


def kernels(races: Races) -> None:
    load = workload(races, 8192)
    for name in OPS:
        times = races.seconds(
            *(load.both_passes(load.forward(name, 1, k)) for k in ("auto", "torch"))
        )
        races.faster(f"`{name}` at 8,192, against `kernel=torch`", times, least=None)


def lengths(races: Races) -> None:
    loads = workload(races, 20480), workload(races, 2048)
    for name in OPS:
        pair = [load.both_passes(load.forward(name)) for load in loads]
        races.costs(f"`{name}` at 20,480, against 2,048", races.seconds(*pair), most=11)
        races.costs("Its memory", map(partial(megabytes, races), pair), most=11, unit="MB")


def blocks(races: Races) -> None:
    load = workload(races, 2048)
    pair = (load.both_passes(load.forward("titans", count)) for count in (16, 1))
    races.costs("`titans` with 16 blocks, against 1", races.seconds(*pair), most=0.75)


if __name__ == "__main__":
    everything = {function.__name__: function for function in (peers, kernels, lengths, blocks)}
    races = Races(__doc__, list(everything), rounds=4)
    for chosen in races.options.only:
        everything[chosen](races)
    sys.exit(races.missed)
