"""Running the jobs of a sweep or a reproduction. One that fails does not stop the others."""

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from common.cli.config import Composer
from common.cli.sweeps import require_alike
from common.cli.verb import Verb
from common.cli.worker import STOPPED, Outcome, can_fork, run_in_worker
from common.config.command import CommandConfig
from common.config.training import TrainingConfig
from common.errors import SIGNALLED, RunFailedError, RunStoppedError, UserError, first_line
from common.runs.failures import read_failures
from common.runs.job_list import JobList


class Job(NamedTuple):
    name: str
    verb: str
    arguments: tuple[str, ...]
    needs: str | None = None  # the name of a job that must succeed first

    @property
    def label(self) -> str:
        """The job's name, or its subcommand if the sweep has only this one unnamed job."""
        return self.name or self.verb


@dataclass
class Launcher:
    """Runs jobs in this process, in worker processes or on a cluster.

    Args:
        config_dir, saved: the command's `--config-dir` and `--config`.
        cluster: its `hydra/launcher` overrides.
        inline: run single-device jobs in this process, and not each in one of its own.
    """

    program: str
    verbs: dict[str, Verb]
    config_dir: str | None = None
    saved: str | None = None
    cluster: Sequence[str] = ()
    inline: bool = False
    _composers: dict[str, Composer] = field(default_factory=dict, init=False)
    _configs: dict[Job, CommandConfig] = field(default_factory=dict, init=False)

    def composer(self, verb: str) -> Composer:
        if verb not in self._composers:
            self._composers[verb] = Composer(self.verbs[verb].config, self.config_dir, self.saved)
        return self._composers[verb]

    def config(self, job: Job) -> CommandConfig:
        """Return a job's validated config."""
        if job not in self._configs:
            self._configs[job] = self.composer(job.verb).load(job.arguments)
        return self._configs[job]

    def folders(self, jobs: list[Job]) -> list[Path]:
        """Return where the jobs wrote, each place once."""
        outs = (self.config(job).destination for job in jobs)
        return [Path(out).expanduser() for out in dict.fromkeys(outs) if out]

    def check(self, jobs: list[Job]) -> None:
        """Validate every job, and compare the trainings with the runs that they would resume."""
        configs = [self.config(job) for job in jobs]
        trainings = [config for config in configs if isinstance(config, TrainingConfig)]
        require_alike([config for config in trainings if config.trains and not config.dry_run])

    def run(self, jobs: list[Job], out: Path | None, inline: bool = False) -> None:
        """Run the jobs, note the failures in `out`, and raise at the end if there were any.

        Args:
            inline: run single-device jobs in this process, and not each in one of its own.
        """
        if out is None:
            return self._run_all(jobs, out, inline)
        read_failures(out)  # fails early if the folder has an unrelated failures.json
        with JobList(out).queued({job.name: job.verb for job in jobs}):
            return self._run_all(jobs, out, inline)

    def _run_all(self, jobs: list[Job], out: Path | None, inline: bool) -> None:
        failed: dict[str, int] = {}
        lines = []
        for job, outcome in self._outcomes(jobs, failed, out, inline):
            if (outcome.status == STOPPED or outcome.signals) and not self.cluster:
                raise RunStoppedError(
                    f"Stopped in job {job.label}. Run the same command to resume."
                )
            if outcome.status:
                failed[job.name] = outcome.status
                lines.append(f"Job {job.label} failed with exit status {outcome.status}.")
                if outcome.error or outcome.status < 0 or outcome.status == STOPPED:
                    lines[-1] += f" {outcome.cause}"
            if out is not None:
                JobList(out).end(job.name, outcome.cause if outcome.status else None)
        if failed:
            raise (UserError if set(failed.values()) == {2} else RunFailedError)("\n".join(lines))

    def _outcomes(
        self, jobs: list[Job], failed: dict[str, int], out: Path | None, inline: bool
    ) -> Iterator[tuple[Job, Outcome]]:
        waves = [[job] for job in jobs]
        if self.cluster:
            waves = [[job for job in jobs if bool(job.needs) == later] for later in (False, True)]
        for wave in waves:
            ready = [job for job in wave if job.needs not in failed]
            for job in wave:
                if job.needs in failed:
                    yield job, Outcome(failed[job.needs], f"It needs {job.needs}, which failed.")
            for job in ready:
                print(f"Job {jobs.index(job) + 1} of {len(jobs)}: {job.label}", file=sys.stderr)
            if self.cluster and ready:
                from common.cli.cluster import launch

                by_name = {job.name: job for job in ready}
                commands = {job.name: self._command(job) for job in ready}
                for name, outcome in launch(commands, list(self.cluster), out):
                    yield by_name[name], outcome
            else:
                yield from ((job, self._run_listed(job, out, inline)) for job in ready)

    def _command(self, job: Job) -> list[str]:
        flags = (("--config-dir", self.config_dir), ("--config", self.saved))
        given = [f"{flag}={value}" for flag, value in flags if value]
        return [sys.executable, "-m", self.program, job.verb, *given, *job.arguments]

    def _run_listed(self, job: Job, out: Path | None, inline: bool) -> Outcome:
        with nullcontext() if out is None else JobList(out).running(job.name):
            return self._run_here(job, inline)

    def _run_here(self, job: Job, inline: bool) -> Outcome:
        sys.stdout.flush()
        if not self.config(job).is_on_one_device:
            from common.base.launch import own_rendezvous

            return run_in_worker(self._command(job), variables=own_rendezvous())
        function = self.verbs[job.verb].load(in_own_process=not self.inline)
        if not (inline or self.inline):
            return run_in_worker(self._command(job), fork=can_fork())
        SIGNALLED.clear()
        try:
            function(self.config(job))
        except RunStoppedError:
            return Outcome(STOPPED)
        except (UserError, RunFailedError) as error:
            print(f"{self.program}: error: {error}", file=sys.stderr)
            return Outcome(2 if isinstance(error, UserError) else 1, str(error))
        except Exception as error:  # as in a process of its own, it ends this job alone
            traceback.print_exc()
            return Outcome(1, first_line(error))
        return Outcome(STOPPED if SIGNALLED.is_set() else 0)
