"""`reproduce` and `report`."""

import sys
from pathlib import Path
from typing import Any

import yaml

from common.cli.config import Composer, key_of
from common.cli.jobs import Job, Launcher
from common.errors import RunFailedError, UserError, require_number, require_switch
from common.limits import require_limits
from common.report.writing import write_report
from common.reproduce.dry_run import list_jobs
from common.reproduce.manifest import exhibits_of, note_targets
from common.reproduce.plan import Paper, Plan
from common.run_folder import RunFolder
from common.tasks.benchmarks import BENCHMARKS, load_rows
from common.tasks.task import as_list


def report(paper: Paper, arguments: list[str], launcher: Launcher, _: bool = False) -> list[Path]:
    if len(arguments) != 1:
        raise UserError("A report takes one folder.", f"Run `{launcher.program} report runs/a`.")
    root = Path(arguments[0]).expanduser()
    print(write_report(root, lambda: exhibits_of(paper, root, launcher.program)))
    return [root / "report"]


def reproduce(
    paper: Paper, arguments: list[str], launcher: Launcher, show_config: bool
) -> list[Path]:
    program, offered = launcher.program, paper.targets | paper.studies
    own_keys = ("scale", "out", "dry_run", "inline", program)
    own = [a for a in arguments if "=" in a and key_of(a).partition(".")[0] in own_keys]
    overrides = [argument for argument in arguments if "=" in argument and argument not in own]
    config = Composer("reproduce", launcher.config_dir).compose(own)
    config = {key: config[key] for key in own_keys}
    if show_config:
        print(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), end="")
        return []
    targets = _chosen_targets(paper, [argument for argument in arguments if "=" not in argument])
    _require_settings(config, program)
    out = Path(config["out"] or f"runs/{program}-{config['scale']}").expanduser()
    plan = Plan(paper, out, config["scale"], config[program], overrides)
    for target in targets:
        offered[target](plan)
    jobs = list(plan.jobs.values())
    if config["dry_run"]:
        print(list_jobs(paper, jobs, launcher))
        return []
    _require_inputs(jobs, launcher)
    note_targets(out, program, plan, targets, overrides)
    try:
        launcher.run(jobs, out, config["inline"])
    except (UserError, RunFailedError):
        report(paper, [str(out)], launcher)
        raise
    report(paper, [str(out)], launcher)
    return launcher.folders(jobs)


def _chosen_targets(paper: Paper, names: list[str]) -> list[str]:
    choices = {name: [name] for name in paper.targets} | {"all": list(paper.targets)}
    choices |= {name: [name] for name in paper.studies} | {"studies": list(paper.studies)}
    for name in names or [""]:
        if not choices.get(name):
            cause = f"There is no target named {name}." if name else "No target is given."
            raise UserError(cause, f"Choose from: {', '.join(filter(choices.get, choices))}.")
    return list(dict.fromkeys(target for name in names for target in choices[name]))


def _require_settings(config: dict[str, Any], program: str) -> None:
    for key in ("dry_run", "inline"):
        require_switch(key, config[key])
    usual = Composer("reproduce").compose()[program]
    for key, value in config[program].items():
        if isinstance(usual.get(key), list) and usual[key] and isinstance(usual[key][0], int):
            config[program][key] = as_list(value)
            for number in config[program][key] or [None]:
                require_number(f"{program}.{key}", number, whole=True, at_least=0)
        elif isinstance(usual.get(key), list):
            config[program][key] = list(map(str, as_list(value)))
        elif isinstance(usual.get(key), int):
            require_number(f"{program}.{key}", value, whole=True, at_least=1)


def _require_inputs(jobs: list[Job], launcher: Launcher) -> None:
    """Refuse now what would otherwise fail after hours of training."""
    needed: dict[str, tuple[Any, Any]] = {}
    for job in jobs:
        config = launcher.config(job)
        require_limits(config)
        if job.verb == "train":
            RunFolder(config["out"]).require_same_run(config)
        elif job.verb == "eval":
            where = config["eval"]["data_dir"], config["eval"].get("stand_ins")
            needed |= {t: where for t in as_list(config["eval"]["tasks"]) if t in BENCHMARKS}
    absent = [task for task, at in needed.items() if "stand_in" in load_rows(task, *at).settings]
    if absent:
        print(f"Generated rows stand in for: {', '.join(absent)}.", file=sys.stderr)
