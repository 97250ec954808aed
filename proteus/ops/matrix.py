"""Building blocks for rules with a matrix state S [B, H, K, V]."""

import torch
from torch import Tensor

from proteus.ops.chunks import decay_between, decay_from_start, join_chunks, split_chunks


def outer(k: Tensor, v: Tensor) -> Tensor:
    """Return k vᵀ: [..., K], [..., V] -> [..., K, V]."""
    return k[..., :, None] * v[..., None, :]


def read(memory: Tensor, mask: Tensor, q: Tensor) -> Tensor:
    """Return Sᵀq over the open rows: mask [B, K], q [B, H, K] -> [B, H, V]."""
    return ((q * mask[:, None])[..., None] * memory).sum(-2)


def update(memory: Tensor, mask: Tensor, log_decay: Tensor, write: Tensor) -> Tensor:
    """Return a S + write on the open rows, and S on the rest: mask [B, K], log_decay [B, H]."""
    updated = log_decay.exp()[..., None, None] * memory + write
    return torch.where(mask[:, None, :, None], updated, memory)


def mask_keys(k: Tensor, mask: Tensor | None) -> Tensor:
    """Zero the locked coordinates of k [B, T, H, K], for mask [B, T, K]."""
    return k if mask is None else k * mask[:, :, None]


def chunked_sum(
    memory: Tensor, q: Tensor, writes: list[tuple[Tensor, Tensor]], log_decay: Tensor
) -> tuple[Tensor, Tensor]:
    """Run S = a S + Σ k vᵀ, y = Sᵀq, with the sum over the pairs (k, v) of `writes`."""
    batch, length, size = *q.shape[:2], chunk_size(q)
    q, log_decay = split_chunks(q, size), split_chunks(log_decay, size)
    between, from_start = decay_between(log_decay), decay_from_start(log_decay)[..., None]
    to_end = between[..., -1, :, None]  # [N, BH, C, 1]
    pairs = [(split_chunks(k, size), split_chunks(v, size)) for k, v in writes]
    within = [((q @ k.mT) * between) @ v for k, v in pairs]
    added = [(k * to_end).mT @ v for k, v in pairs]

    state, starts = memory.flatten(0, 1), []
    for kept, write in zip(from_start[:, :, -1:], sum(added[1:], added[0]), strict=True):
        starts.append(state)
        state = torch.addcmul(write, kept, state)

    output = sum(within, (q * from_start) @ torch.stack(starts))
    return join_chunks(output, batch, length), state.view(memory.shape)


def chunked_delta(
    memory: Tensor, q: Tensor, k: Tensor, v: Tensor, p: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Run S = a S + k uᵀ, y = Sᵀq, where u = beta (v - Sᵀp) reads S before its decay.

    In a chunk that starts from S°, each u depends on the earlier ones through a strictly lower
    triangular matrix L: (I + L) U = beta (V - decayed P S°). That is solved for all chunks at
    once, which leaves two products per chunk in the loop.
    """
    batch, length, size = *q.shape[:2], chunk_size(q)
    q, k, v, p, log_decay, beta = (split_chunks(x, size) for x in (q, k, v, p, log_decay, beta))
    between, from_start = decay_between(log_decay), decay_from_start(log_decay)[..., None]
    # The feedback of token t sees the decays up to t - 1.
    between_before = torch.nn.functional.pad(between[..., :-1, :], (0, 0, 1, 0))
    from_start_before = torch.nn.functional.pad(from_start[..., :-1, :], (0, 0, 1, 0), value=1.0)
    p, v = p * beta[..., None], v * beta[..., None]
    solve = UnitLowerInverse.apply((p @ k.mT) * between_before)  # [N, BH, C, C]
    free, feedback = solve @ v, solve @ (p * from_start_before)
    keys_at_end = (k * between[..., -1, :, None]).mT  # [N, BH, K, C]
    starts, corrections, memory = carry_delta(
        memory, from_start[:, :, -1:], free, feedback, keys_at_end
    )
    within = ((q @ k.mT) * between) @ corrections
    return join_chunks(within + (q * from_start) @ starts, batch, length), memory


def carry_delta(
    memory: Tensor, kept: Tensor, free: Tensor, feedback: Tensor, keys_at_end: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Run U = free - feedback S, S = kept S + keys_at_end U over chunks, which are [N, BH, ...].

    Returns:
        Each chunk's S at its start, each chunk's U, and the last S.
    """
    state, starts, corrections = memory.flatten(0, 1), [], []
    chunks = zip(kept, free, feedback, keys_at_end, strict=True)
    for chunk_kept, chunk_free, chunk_feedback, keys in chunks:
        starts.append(state)
        corrections.append(torch.baddbmm(chunk_free, chunk_feedback, state, alpha=-1))
        state = torch.baddbmm(chunk_kept * state, keys, corrections[-1])
    return torch.stack(starts), torch.stack(corrections), state.view(memory.shape)


def chunk_size(q: Tensor) -> int:
    # Work within a chunk grows with its size, and work on the state with K / size.
    return min(q.shape[1], 64 if q.shape[-1] > 64 or q.is_cuda else 32)


class UnitLowerInverse(torch.autograd.Function):
    """(I + L)⁻¹ for strictly lower triangular L. Its backward is two products, with no solve."""

    @staticmethod
    def forward(lower: Tensor) -> Tensor:
        identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
        return torch.linalg.solve_triangular(lower, identity, upper=False, unitriangular=True)

    @staticmethod
    def setup_context(ctx: torch.autograd.function.FunctionCtx, _: object, output: Tensor) -> None:
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, grad: Tensor) -> Tensor:  # type: ignore[no-untyped-def]
        (inverse,) = ctx.saved_tensors
        return -(inverse.mT @ grad @ inverse.mT).tril(-1)
