"""Time the ops against their peers, in turn in one process.

Unless a row says otherwise: forward and backward, with batch 1 and 4 heads of 64 in float32; on a
GPU, the 24 heads of size 760m in bfloat16. A peer that is not installed is left out. Exits 1 if a
ratio is outside its bound.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from racing import Races
from torch import Tensor

from common.base.measure import peak_bytes
from proteus import ops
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
# ONNX Runtime has no backward pass. The tokens, heads, key and value widths, and least speed-up:
ONNX_CASES = [
    (512, 4, 64, 64, None),  # in the cache, both sides are bound by the same multiply-adds
    (4096, 4, 64, 64, 2),
    (512, 4, 128, 128, None),
    (4096, 4, 128, 128, 2),
    (1024, 4, 256, 512, 2),
    (1, 4, 64, 64, 0.5),
    (1, 16, 128, 128, 1),
]
ONNX_GATES = {
    "gated_deltanet": ("log_decay", "beta"),
    "deltanet": ("beta",),
    "retnet": ("log_decay",),
}
TOKEN_CALLS = 50  # in one timing
CORES_CASES = [
    ("titans", 64),
    *product(("comba", "gated_deltanet", "deltanet", "retnet", "swla"), (64, 128)),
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


@torch.no_grad()
def onnx(races: Races) -> None:
    """The forward pass on a CPU. One token continues from a state, as in decoding."""
    try:
        from onnx_peer import linear_attention
    except ImportError as error:
        print(f"ONNX Runtime is left out: {error}", file=sys.stderr)
        return
    for length, heads, keys, values, least in [] if races.on_gpu else ONNX_CASES:
        load = Workload(length, heads, keys, value_dim=values)
        gates = {"log_decay": load.log_decay, "beta": load.gate}
        given = {"q": load.q, "k": load.k, "v": load.v}
        calls, scale, unit = 1, 1e3, "ms"
        if length == 1:
            given["state"] = torch.randn(1, heads, keys, values)
            calls, scale, unit = TOKEN_CALLS, 1e6 / TOKEN_CALLS, "µs"
        for name, own in ONNX_GATES.items():
            inputs = given | {gate: gates[gate] for gate in own}
            sides = partial(getattr(ops, name), **inputs), linear_attention(name, inputs)
            times = races.typical_pair(*(partial(repeat, side, calls) for side in sides))
            shape = f"{length:,} with {heads} heads of {keys} x {values}"
            what = f"`{name}` forward at {shape}, against ONNX Runtime"
            races.faster(what, [scale * time for time in times], least, unit)


def repeat(function: Callable[[], object], count: int) -> None:
    for _ in range(count):
        function()


def cores(races: Races) -> None:
    if not races.has_two_cores:
        return
    for name, dim in CORES_CASES:
        load = Workload(8192, heads=1, dim=dim)
        times = races.on_two_cores_and_one(load.both_passes(load.forward(name)))
        what = f"`{name}` at 8,192 with one head of {dim}, on two cores against one"
        races.faster(what, times, least=1.7)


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
    functions = onnx, peers, cores, kernels, lengths, blocks
    everything = {function.__name__: function for function in functions}
    races = Races(__doc__, list(everything), rounds=4)
    for chosen in races.options.only:
        everything[chosen](races)
    sys.exit(races.missed)
