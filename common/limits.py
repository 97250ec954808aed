"""The largest sizes that commands accept, so that a slip of the keyboard is refused at once.

docs/config.md lists them. Saved models are not held to them.
"""

from collections.abc import Mapping
from typing import Any

from common.errors import UserError

_KEYS_BY_LIMIT = {
    2**24: "data.context data.min_context data.easy_context eval.lengths lengths schedule.horizon",
    2**20: "max_new_tokens data.room question_tokens answer_tokens data.batch_size "
    "memory.blocks memory.horizon model.intermediate_size",
    10**6: "eval.samples eval.questions repeats data.validation_samples data.fwe_vocabulary",
    2**17: "memory.segment memory.key_lags",
    2**16: "eval.batch_size backbone.batch_size model.hidden_size model.conv_size",
    2**14: "memory.rank backbone.hidden_size",
    2**12: "model.num_hidden_layers model.window",
    2**10: "num_beams memory.heads backbone.num_hidden_layers model.memory_expansion "
    "model.hidden_ratio",
}
LIMITS = {key: limit for limit, keys in _KEYS_BY_LIMIT.items() for key in keys.split()}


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
