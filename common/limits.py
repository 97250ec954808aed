"""The largest sizes that commands accept, so that a slip of the keyboard is refused at once.

docs/config.md lists them. Saved models are not held to them.
"""

from collections.abc import Mapping
from typing import Any

from common.errors import UserError

MOST_TOKENS = 2**24
LIMITS = {
    **dict.fromkeys(("eval.lengths", "lengths", "schedule.horizon"), MOST_TOKENS),
    **dict.fromkeys(("data.context", "data.min_context", "data.easy_context"), MOST_TOKENS),
    **dict.fromkeys(("max_new_tokens", "data.room", "question_tokens", "answer_tokens"), 2**20),
    **dict.fromkeys(("eval.samples", "eval.questions", "repeats"), 10**6),
    **dict.fromkeys(("data.validation_samples", "data.fwe_vocabulary"), 10**6),
    **dict.fromkeys(("memory.segment", "memory.key_lags"), 2**17),
    **dict.fromkeys(("memory.blocks", "memory.horizon"), 2**20),
    **dict.fromkeys(("eval.batch_size", "data.batch_size", "backbone.batch_size"), 2**16),
    **dict.fromkeys(("memory.rank", "backbone.hidden_size"), 2**14),
    **dict.fromkeys(("num_beams", "memory.heads", "backbone.num_hidden_layers"), 2**10),
}


def require_limits(config: Mapping[str, Any], prefix: str = "") -> None:
    """Refuse any size in `config` that is above its limit. Other faults are left to its user."""
    for name, value in config.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping):
            require_limits(value, f"{key}.")
        elif key in LIMITS:
            for size in value if isinstance(value, list) else [value]:
                if isinstance(size, int | float) and size > LIMITS[key]:
                    raise UserError(f"{key}={size} is too large.", f"Give at most {LIMITS[key]:,}.")
