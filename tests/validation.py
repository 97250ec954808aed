"""Checking a command's keys and values without running it."""

from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from common.cli.jobs import Launcher
from tests.helpers import PROGRAMS


def validate(command):
    """Take a command up to the call of its subcommand, and raise any `UserError` on the way."""
    name, verb, *arguments = command
    program = PROGRAMS[name]
    if verb == "reproduce":
        arguments.append("dry_run=true")
    elif verb in program.verbs:
        idle = replace(program.verbs[verb], function=f"{__name__}:_nothing")
        program = replace(program, verbs=program.verbs | {verb: idle})
    with (
        patch.object(Launcher, "run", _validate_jobs),
        patch("common.reproduce.commands.list_jobs", _validate_plan),
        patch(
            "common.reproduce.request.Reproduction._choose", lambda _: None
        ),  # which sizes models
    ):
        program.run(verb, *arguments)


def _nothing(*_):
    return []


def _validate_jobs(launcher, jobs, out=None, inline=False):
    for job in jobs:
        launcher.config(job)
    if launcher.cluster:
        from common.cli.cluster import launcher_keys

        launcher_keys(list(launcher.cluster), Path("logs"))


def _validate_plan(jobs, costs):
    """A command's own keys go to all jobs of a subcommand alike, so one of each will do."""
    _validate_jobs(costs.launcher, {job.verb: job for job in jobs}.values())
    return ""
