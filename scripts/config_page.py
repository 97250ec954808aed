"""Write docs/config.md from the fields: `make docs`."""

from collections.abc import Iterator
from pathlib import Path

from common.cli.reference import Entry, entries
from mone.cli import PROGRAM as MONE
from proteus.cli import PROGRAM as PROTEUS

PAGE = Path(__file__).parents[1] / "docs" / "config.md"
OPENING = """\
<!-- `make docs` writes this page from the fields in common/config/ and */schema/. -->

# Every config key

Set a key as `key=value`. A group such as `size=tiny` sets many keys at once. `SUBCOMMAND --help`
lists a subcommand's groups and keys, and `SUBCOMMAND ... --cfg job` prints the values that it would
run with. A key has the default below unless a file in `configs/` sets it: the subcommand's own, or
a chosen group's. A key with no default gets its value from such a file, or from you.

An unknown key is refused, and the error suggests the nearest valid one. This also applies to keys
added with `+`, in your own YAML files and in an edited `config.yaml`. Use `+` for the arguments of
[your own classes](extending.md), and for keys that other keys are interpolated from.

A value that is "taken literally" needs no quoting for Hydra, and is neither swept nor interpolated.
A list also accepts a single value, except for pairs, `data.tasks`, `memory.key_lags` and
`model.periods`. When you resume a run, you may change only the keys marked "yes" under "Free".

## Limits

A size above its limit is refused before any model or data is loaded. A smaller size can still be
too large for your machine. Training, evaluation and beam search estimate their memory, and refuse
to start if it cannot fit.
"""
PASSED_ON = "Any other key [goes to the jobs](reproducing.md#changing-a-reproduction)."


def page() -> str:
    return "\n".join([OPENING, *_parts()])


def _parts() -> Iterator[str]:
    """Yield the tables: for each subcommand the shared keys first, and then each program's own."""
    for verb in {**PROTEUS.verbs, **MONE.verbs}:
        own, notes = {}, {}
        for program in (PROTEUS, MONE):
            if verb in program.verbs:
                schema, train = program.verbs[verb].config, program.verbs["train"].config
                extends = verb != "train" and issubclass(schema, train)
                inherited = entries(train) if extends else []
                own[program.name] = [entry for entry in entries(schema) if entry not in inherited]
                notes[verb] = "It also takes the keys of `train`." if extends else ""
                if program.verbs[verb].with_names:
                    notes[verb] += " Given a target, it takes those of `reproduce` instead."
                if schema.passes_on("seed"):
                    notes[verb] = PASSED_ON
        shared = [e for e in own.get(PROTEUS.name, ()) if e in own.get(MONE.name, ())]
        note, trains = notes.pop(verb), verb == "train"
        if shared:
            yield _table(f"`{verb}`, of both commands", note, shared, trains)
        for command, keys in own.items():
            if rest := [entry for entry in keys if entry not in shared]:
                yield _table(f"`{command} {verb}`", "" if shared else note, rest, trains)


def _table(title: str, note: str, keys: list[Entry], trains: bool) -> str:
    rows = [["Key", "Takes", "Default", "Meaning", "Free"], ["---"] * 5]
    for key in keys:
        rows.append([f"`{key.name}`", key.takes, key.default, key.meaning, "yes" * key.is_free])
    table = "\n".join(f"| {' | '.join(row[: 4 + trains])} |" for row in rows)
    return "\n\n".join(filter(None, [f"## {title}", note, table])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
