"""These tests need torch, Triton and pytest alone. They run on a GPU, or interpreted."""

import os
from importlib.util import find_spec

import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture
def device(request, monkeypatch):
    pytest.importorskip("triton")
    if INTERPRETED and not request.node.get_closest_marker("gpu"):
        from triton.runtime.autotuner import Autotuner

        # Tuning times each choice on a GPU.
        monkeypatch.setattr(Autotuner, "prune_configs", lambda self, _: self.configs[:1])
        monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: [0.0])
        for name in ("chunk_h", "chunk_delta_h") if find_spec("fla") else ():
            monkeypatch.setattr(f"fla.ops.common.{name}.range", typed_range, raising=False)
        return "cpu"
    if INTERPRETED or not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return "cuda"


def typed_range(*bounds):
    """Compiled, a loop's index is a tensor, and fla converts it. The interpreter's is an int."""
    import triton.language as tl

    return (tl.full((), index, tl.int32) for index in range(*bounds))
