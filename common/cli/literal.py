"""The keys whose values are taken as typed, since Hydra would reject, sweep or interpolate them."""

import re
from collections.abc import Mapping, Sequence

from common.cli.arguments import key_of
from common.config.command import CommandConfig
from common.config.fields import Mark
from common.config.key import Key, declared_name
from common.config.values import Values
from common.errors import UserError
from common.runs import stored

ITEM = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|([^,]*?))\s*,""")
SEVERAL_LISTS = re.compile(r"\[[^][]*\](,\[[^][]*\])+")


def literal_keys(schema: type[CommandConfig]) -> dict[str, Key]:
    """Include those of `train`, as a user's class may take `data.path` in any command."""
    of_training = stored.marked(Mark.TEXT) | stored.marked(Mark.PATH)
    return of_training | schema.marked(Mark.TEXT) | schema.marked(Mark.PATH)


def split_literal(arguments: Sequence[str], keys: Mapping[str, Key]) -> tuple[Values, list[str]]:
    """Return the values that `arguments` give to any of `keys`, and the arguments for Hydra."""
    literal: Values = {}
    overrides = []
    for argument in arguments:
        name, (_, equals, text) = key_of(argument), argument.partition("=")
        key = keys.get(declared_name(name)) if equals else None
        if key is None or (key.is_list and SEVERAL_LISTS.fullmatch(text)):  # the latter is a sweep
            overrides.append(argument)
        else:
            literal[name] = _value(name, key, text)
    return literal, overrides


def _value(name: str, key: Key, text: str) -> str | list[str] | None:
    if Mark.TEXT in key.marks:
        return text
    if not text:
        raise UserError(f"{name}= is empty.", "Give it a value, or leave it out.")
    if text == "null" and (key.may_be_null or key.is_list):
        return None
    if key.is_list and text.startswith("[") and text.endswith("]"):
        items = ("".join(groups) for groups in ITEM.findall(f"{text[1:-1]},"))
        return [item for item in items if item]
    return text
