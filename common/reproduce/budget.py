"""`budget_gpu_hours`: the largest models, and the most tokens, that fit."""

from collections.abc import Callable

from common.config.estimate import rounded
from common.config.section import Section
from common.config.values import Values
from common.config.verbs import Scale
from common.errors import UserError
from common.report.scale import short
from common.reproduce.costs import Costs, trainings_of
from common.reproduce.plan import Plan, listed

# With fewer, a smaller model makes better use of the same compute (Hoffmann et al., 2022).
TOKENS_PER_PARAMETER = 20

Planner = Callable[[Scale], Plan[Scale]]


class Choice(Section):
    """What a budget changes in a scale. It is stored, so that a new speed cannot change it."""

    gpu_hours: float
    keys: Values  # of the scale
    steps: int | None  # of the trainings that set none of their own
    commands: list[str]  # a hash of each command that was found to fit

    def applied_to(self, scale: Scale) -> Scale:
        steps = [_steps_key(self.steps)] if self.steps else []
        return scale.replace(**self.keys, train=[*scale.train, *steps])

    def describe(self, program: str) -> str:
        budget = f"a budget of {self.gpu_hours:g} GPU hours"
        changes = [f"{program}.{key}={listed(value)}" for key, value in self.keys.items()]
        changes += [_steps_key(self.steps)] if self.steps else []
        if not changes:
            return f"The whole scale fits {budget}."
        return f"Scaled down to fit {budget}: {' '.join(changes)}."


def choose(gpu_hours: float, scale: Scale, planned: Planner, costs: Costs) -> Choice:
    """Take the first model size that fits, with fewer steps if it still gets enough tokens."""
    choice = Choice(gpu_hours=gpu_hours, keys={}, steps=None, commands=[])
    if hours_of(planned(scale), costs) <= gpu_hours:
        return choice
    smaller = costs.paper.smaller(scale)
    for keys in smaller:
        choice = choice.replace(keys={k: v for k, v in keys.items() if v != getattr(scale, k)})
        plan = planned(choice.applied_to(scale))
        if hours_of(plan, costs) <= gpu_hours:
            return choice
        shortest = planned(choice.replace(steps=1).applied_to(scale))
        cut = [name for name, job in shortest.jobs.items() if _steps_key(1) in job.arguments]
        steps, is_enough = _most_steps(gpu_hours, plan, cut, costs)
        if steps >= 1 and (is_enough or keys is smaller[-1]):
            return choice.replace(steps=steps)
    raise UserError(
        f"budget_gpu_hours={gpu_hours:g} is too small: the smallest plan takes "
        f"{rounded(hours_of(shortest, costs))} GPU hours.",
        "Raise it, or choose fewer targets, fewer seeds or a smaller scale=.",
    )


def hours_of(plan: Plan[Scale], costs: Costs) -> float:
    return sum(cost.hours for cost in costs.of(list(plan.jobs.values()), gpus_only=True).values())


def describe_plan(plan: Plan[Scale], costs: Costs) -> str:
    """Say what the largest training is, and what the whole plan takes."""
    jobs = list(plan.jobs.values())
    by_job, trainings = costs.of(jobs, gpus_only=True), trainings_of(jobs, costs.launcher)
    if not trainings:
        return "The plan trains nothing."
    size = max(map(costs.size, trainings.values()), key=lambda size: size.flops)
    unmeasured = sum(not by_job[name].rate for name in trainings)
    basis = "at the speeds that `pilot` measured"
    if unmeasured:
        basis = (
            f"at {costs.asked.describe_assumption()} for {unmeasured} of its {len(trainings)} "
            "trainings, which `pilot` has not measured"
        )
    return (
        f"The largest training has {short(size.parameters)} trained parameters and "
        f"{short(size.tokens)} tokens. The plan takes {rounded(hours_of(plan, costs))} GPU hours, "
        f"{basis}."
    )


def _most_steps(
    gpu_hours: float, plan: Plan[Scale], cut: list[str], costs: Costs
) -> tuple[int, bool]:
    """Return how many steps the trainings in `cut` can take, and whether those suit their size."""
    if not cut:
        return 0, False
    by_job = costs.of(list(plan.jobs.values()), gpus_only=True)
    trainings = trainings_of([plan.jobs[name] for name in cut], costs.launcher)
    whole = {name: config.trainer.max_steps for name, config in trainings.items()}
    fixed = sum(cost.hours for name, cost in by_job.items() if name not in trainings)
    per_step = sum(by_job[name].hours / whole[name] for name in trainings)
    steps = min(int((gpu_hours - fixed) / per_step), *whole.values())
    is_enough = all(
        by_job[name].tokens * steps / whole[name]
        >= TOKENS_PER_PARAMETER * costs.size(config).parameters
        for name, config in trainings.items()
    )
    return steps, is_enough


def _steps_key(steps: int) -> str:
    return f"trainer.max_steps={steps}"
