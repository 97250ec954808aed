"""Documentation of the keys: `--help`, the reference page and the unknown-key error."""

import difflib
import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from common.config.catalog import shipped_targets
from common.config.command import CommandConfig
from common.config.fields import Mark
from common.config.key import Key
from common.config.values import Values, dotted
from common.errors import UserError
from common.runs import upgrade


class Entry(NamedTuple):
    """One key, in Markdown."""

    name: str
    takes: str
    default: str  # empty if the field has none
    meaning: str
    is_free: bool


def entries(schema: type[CommandConfig]) -> list[Entry]:
    """Return the keys that a subcommand takes."""
    groups = schema.groups()
    choices: dict[Entry, list[str]] = defaultdict(list)
    for key in schema.all_keys():
        having = _choices_with(key, groups)
        if key.section is None and (having or key.kind is None):
            entry = Entry(key.name, _takes(key), _default(key), key.meaning, key.is_free)
            choices[entry] += having
    return [
        entry._replace(meaning=f"With {_either(having)}. {entry.meaning}") if having else entry
        for entry, having in choices.items()
    ]


def keys_help(schema: type[CommandConfig]) -> list[str]:
    lines = []
    for entry in entries(schema):
        for indent, text in ((2, f"{entry.name}: {entry.takes}"), (6, entry.meaning)):
            plain = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", text).replace("`", "")
            lines += textwrap.wrap(
                plain, 100, initial_indent=" " * indent, subsequent_indent=" " * 6
            )
    return lines


def unknown_key(schema: type[CommandConfig], key: str, values: Values) -> UserError:
    if refusal := schema.instead_of(key, values):
        return refusal
    known = [*dotted(values), *schema.known_keys(values)]
    unused = schema.unknown_keys(values)
    fix = nearest(key, (other for other in known if other not in unused))
    alike = [other for other in schema.all_keys() if other.name == key]
    if having := [choice for other in alike for choice in _choices_with(other, schema.groups())]:
        fix = f"It is available with {_either(having).replace('`', '')}."
    return no_such_key(key, fix)


def no_such_key(key: str, fix: str) -> UserError:
    if (successor := upgrade.dotted_key(key)) != key:
        fix = f"It is now {successor}."
    elif key in upgrade.RETIRED:
        fix = "It was removed. CHANGELOG.md says what to do instead."
    return UserError(f"There is no key {key}.", fix)


def nearest(key: str, known: Iterable[str]) -> str:
    others = [other for other in known if not f"{key}.".startswith(f"{other}.")]
    elsewhere = [other for other in others if other.endswith(f".{key.rpartition('.')[2]}")]
    close = difflib.get_close_matches(key, others, 1, 0.9) or elsewhere[:1]
    close = close or difflib.get_close_matches(key, others, 1)
    return "".join(f"Did you mean {other}? " for other in close) + "Add --help to see the keys."


def _choices_with(key: Key, groups: dict[str, list[str]]) -> list[str]:
    """Return what a user types to get the kind of section that has `key`."""
    if key.kind is None:
        return []
    section, chooser, values = key.name.partition(".")[0], key.kind.chosen_by, key.kind.chosen_for
    if chooser == "_target_":
        targets = shipped_targets(section)
        return [f"{section}={o}" for o in groups.get(section, ()) if targets[o] in values]
    return [f"{section}{'' if chooser == 'name' else f'.{chooser}'}={value}" for value in values]


def _either(choices: list[str]) -> str:
    return " or ".join(f"`{choice}`" for choice in dict.fromkeys(choices))


def _default(key: Key) -> str:
    if key.field.is_required():
        return ""
    default = key.default()
    is_word = isinstance(default, str) and default
    return f"`{default if is_word else json.dumps(default, separators=(',', ':'))}`"


def _takes(key: Key) -> str:
    parts = [key.type_in_words]
    if key.limit:
        parts.append(f"at most {key.limit:,}")
    if Mark.TEXT in key.marks or Mark.PATH in key.marks:
        parts.append("taken literally")
    return "; ".join(parts)
