"""From a command's arguments to its jobs, for `reproduce`, `prepare` and `pilot`."""

from collections.abc import Sequence
from pathlib import Path

from common.base.hashing import digest
from common.cli.arguments import is_setting, key_of
from common.cli.jobs import Job, Launcher
from common.config.estimate import rounded
from common.config.training import TrainingConfig
from common.config.verbs import ReproduceConfig, Scale
from common.errors import UserError
from common.reproduce import budget
from common.reproduce.budget import Choice
from common.reproduce.costs import Costs
from common.reproduce.manifest import has_begun, stored_choice
from common.reproduce.plan import Paper, Plan
from common.runs import upgrade
from common.runs.stored import is_free


class Reproduction:
    """The targets that a command names, at its scale and within its budget. It writes nothing."""

    def __init__(
        self, paper: Paper, config: ReproduceConfig, arguments: Sequence[str], launcher: Launcher
    ) -> None:
        self.paper, self.config = paper, config
        self.out = Path(config.out or f"runs/{paper.program}-{config.scale}").expanduser()
        self.settings = list(filter(is_setting, arguments))
        self.overrides = [each for each in self.settings if config.passes_on(key_of(each))]
        self.targets = _chosen_targets(paper, [n for n in arguments if n not in self.settings])
        self.costs = Costs(paper, launcher, config)
        self.choice = self._choose()
        self.keys = (
            self.choice.applied_to(config.papers_keys) if self.choice else config.papers_keys
        )

    def plan(self, keys: Scale | None = None) -> Plan[Scale]:
        plan = Plan(self.paper, self.out, self.config.scale, keys or self.keys, self.overrides)
        for target in self.targets:
            (self.paper.targets | self.paper.studies)[target](plan)
        return plan

    def jobs(self) -> list[Job]:
        return list(self.plan().jobs.values())

    def print_choice(self) -> None:
        if self.choice:
            print(self.choice.describe(self.paper.program))
            print(budget.describe_plan(self.plan(), self.costs), flush=True)

    def _choose(self) -> Choice | None:
        """A folder keeps its choice once jobs have begun, and before that while it fits."""
        hours, scale = self.config.budget_gpu_hours, self.config.papers_keys
        is_begun = has_begun(self.out)  # first, as another rank may begin the folder meanwhile
        stored = stored_choice(self.out)
        if is_begun and (stored is None) != (hours is None):
            began = f"with budget_gpu_hours={stored.gpu_hours:g}" if stored else "without a budget"
            raise UserError(
                f"{self.out} was begun {began}.", "Keep to that, or choose another out=."
            )
        if hours is None:
            return None
        shaping = sorted(each for each in self.overrides if not is_free(key_of(each)))
        command = digest([hours, self.config.scale, sorted(self.targets), scale.to_dict(), shaping])
        is_repeated = stored is not None and command in stored.commands
        if stored and is_repeated and is_begun:
            return stored
        if stored and (is_repeated or is_begun):
            needed = budget.hours_of(self.plan(stored.applied_to(scale)), self.costs)
            if needed <= hours:
                return stored.replace(commands=sorted({*stored.commands, command}))
            if is_begun:
                raise UserError(
                    f"{self.out} keeps the sizes that it was begun with, at which this plan takes "
                    f"{rounded(needed)} GPU hours.",
                    "Raise budget_gpu_hours, or choose another out=.",
                )
        return budget.choose(hours, scale, self.plan, self.costs).replace(commands=[command])


def training_job(config: TrainingConfig, arguments: Sequence[str], launcher: Launcher) -> Job:
    """Return the `train` command that a command with train's keys is about."""
    trained = launcher.verbs["train"].config.model_fields
    own = {"dry_run", *type(config).model_fields.keys() - trained.keys()}
    return Job(config.out, "train", tuple(a for a in arguments if key_of(a) not in own))


def require_no_launcher(verb: str, launcher: Launcher) -> None:
    if launcher.cluster:
        raise UserError(
            f"{verb} runs on the machine that starts it.",
            "Leave out hydra/launcher and its keys, and start it with srun or sbatch.",
        )


def _chosen_targets(paper: Paper, names: list[str]) -> list[str]:
    choices = {name: [name] for name in paper.targets} | {"all": list(paper.targets)}
    together = [name for name in paper.studies if name not in paper.by_name_only]
    choices |= {name: [name] for name in paper.studies} | {"studies": together}
    for name in names or [""]:
        if not choices.get(name):
            cause = f"There is no target named {name}." if name else "No target is given."
            if (successor := upgrade.STUDY_NAMES.get(name)) in choices:
                raise UserError(cause, f"It is now {successor}.")
            raise UserError(cause, f"Choose from: {', '.join(filter(choices.get, choices))}.")
    return list(dict.fromkeys(target for name in names for target in choices[name]))
