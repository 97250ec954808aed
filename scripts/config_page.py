"""Write docs/config.md from the fields: `make docs`."""

from collections.abc import Iterator
from pathlib import Path

from common.config.catalog import schema_of
from common.config.reference import Entry, entries
from mone.cli import PROGRAM as MONE
from proteus.cli import PROGRAM as PROTEUS

PAGE = Path(__file__).parents[1] / "docs" / "config.md"
OPENING = """\
<!-- `make docs` writes this page from the fields in common/config/ and */schema/. -->

# Every config key

Keys are given as `key=value`, and a group such as `size=tiny` sets many at once. `VERB --help`
lists a verb's groups and keys, and `VERB ... --cfg job` prints the values that a command would run
with. A size or a backbone brings its own values, so none are repeated here.

A key that the command would not read is refused with the nearest right one, whether it comes with
`+`, from a YAML file of your own or from an edited `config.yaml`. `+` adds the arguments of [your
own classes](extending.md), and keys that others are interpolated from.

A value that is taken literally needs no quoting for Hydra, and is neither swept nor interpolated. A
list also takes a single value, except pairs, `data.tasks`, `memory.key_lags` and `model.periods`. A
run resumes only with the values that it began with, except for the keys marked "yes" under "Free".

## Limits

A size above its limit is refused before any model or data is loaded. A smaller one can still be too
large for the machine; training, evaluation and beam search estimate their memory and refuse that
too.
"""
PASSED_ON = "Any other key [goes to the jobs](reproducing.md#changing-a-reproduction)."


def page() -> str:
    return "\n".join([OPENING, *_parts()])


def _parts() -> Iterator[str]:
    """A verb's shared keys come first, and then each command's own."""
    for verb in {**PROTEUS.verbs, **MONE.verbs}:
        own, notes = {}, {}
        for program in (PROTEUS, MONE):
            if verb in program.verbs:
                name, train = program.verbs[verb].config, program.verbs["train"].config
                extends = verb != "train" and issubclass(schema_of(name), schema_of(train))
                inherited = entries(train) if extends else []
                own[program.name] = [entry for entry in entries(name) if entry not in inherited]
                notes[verb] = "It also takes the keys of `train`." if extends else ""
                if schema_of(name).passes_on("seed"):
                    notes[verb] = PASSED_ON
        shared = [e for e in own.get(PROTEUS.name, ()) if e in own.get(MONE.name, ())]
        note, trains = notes.pop(verb), verb == "train"
        if shared:
            yield _table(f"`{verb}`, of both commands", note, shared, trains)
        for command, keys in own.items():
            if rest := [entry for entry in keys if entry not in shared]:
                yield _table(f"`{command} {verb}`", "" if shared else note, rest, trains)


def _table(title: str, note: str, keys: list[Entry], trains: bool) -> str:
    rows = [["Key", "Takes", "Meaning", "Free"], ["---"] * 4]
    rows += [[f"`{key.name}`", key.takes, key.meaning, "yes" * key.is_free] for key in keys]
    table = "\n".join(f"| {' | '.join(row[: 3 + trains])} |" for row in rows)
    return "\n\n".join(filter(None, [f"## {title}", note, table])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
