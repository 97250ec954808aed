"""Race the ops against their peers, forward and backward, in turn in one process.

    pip install -e ".[bench]" && python scripts/bench_ops.py

Batch 1, 4 heads of 64, float32. Exits 1 if a ratio misses its target.
"""

import argparse
import inspect
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from titans_pytorch import MemoryMLP, NeuralMemory
from torch import Tensor
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

from proteus import block_mask, ops

HEADS, DIM, HIDDEN, CHUNK, BLOCKS = 4, 64, 256, 16, 16

Forward = Callable[[], Tensor]


def leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_()


def inputs(length: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return q, k, v, a gate in (0, 1) and a log decay."""
    q, k, v = torch.randn(3, 1, length, HEADS, DIM)
    gate, decay = torch.randn(2, 1, length, HEADS)
    unit_q, unit_k = F.normalize(q, dim=-1), F.normalize(k, dim=-1)
    return leaf(unit_q), leaf(unit_k), leaf(v), leaf(gate.sigmoid()), leaf(F.logsigmoid(decay + 6))


def comba(length: int) -> dict[str, Forward]:
    q, k, v, beta, log_decay = inputs(length)
    p, mask = leaf(0.5 * k), block_mask(length, DIM, BLOCKS, length)
    peer = inspect.unwrap(torch_chunk_gated_delta_rule)  # the torch form, whatever is installed
    return {
        "transformers' chunked gated delta rule": lambda: peer(q, k, v, log_decay, beta)[0],
        "comba": lambda: ops.comba(q, k, v, p, log_decay, beta)[0],
        f"comba, {BLOCKS} blocks": lambda: ops.comba(q, k, v, p, log_decay, beta, mask)[0],
    }


def titans(length: int) -> dict[str, Forward]:
    q, k, v, gate, log_decay = inputs(length)
    w1, w2 = leaf(torch.randn(HEADS, DIM, HIDDEN)), leaf(0.05 * torch.randn(HEADS, HIDDEN, DIM))
    arguments = (q, k, v, leaf(0.05 * gate), leaf(0.9 * gate), log_decay, w1, w2, CHUNK)
    mask = block_mask(length, HIDDEN, BLOCKS, length)
    # `batch_size` is how often it moves the weights that gradients are taken at, as `chunk` is.
    peer = NeuralMemory(
        dim=HEADS * DIM,
        dim_head=DIM,
        heads=HEADS,
        chunk_size=CHUNK,
        batch_size=CHUNK,
        model=MemoryMLP(DIM, depth=2, expansion_factor=HIDDEN / DIM),
    )
    x = leaf(torch.randn(1, length, HEADS * DIM))
    return {
        "titans-pytorch, with its projections": lambda: peer(x)[0],
        "titans": lambda: ops.titans(*arguments)[0],
        f"titans, {BLOCKS} blocks": lambda: ops.titans(*arguments, mask)[0],
    }


def race(entrants: dict[str, Forward], rounds: int) -> dict[str, float]:
    """Return each entrant's best time."""
    best = dict.fromkeys(entrants, float("inf"))
    for _ in range(rounds):
        for name, forward in entrants.items():
            start = time.perf_counter()
            forward().square().sum().backward()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    torch.set_flush_denormal(True)
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    missed = False
    print("| Op | Tokens | Seconds | Speed against the peer | Target |\n|---|---|---|---|---|")
    for entrants, length, target in ((comba, 8192, 2), (titans, 2048, 6)):
        (peer, baseline), *ours = race(entrants(length), options.rounds).items()
        print(f"| {peer} | {length:,} | {baseline:.3f} | | |")
        for name, seconds in ours:
            print(
                f"| {name} | {length:,} | {seconds:.3f} | {baseline / seconds:.1f}x | {target}x |"
            )
            missed |= baseline / seconds < target
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
