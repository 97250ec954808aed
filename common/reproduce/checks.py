"""What `pilot` checks before it takes a step. Each check says what it found, or raises."""

import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import constants, is_offline_mode

from common.base.device import memory_of
from common.cli.jobs import Job
from common.config.training import TrainingConfig
from common.data.hub import Download
from common.errors import UserError, first_line
from common.reproduce.costs import Costs, longest_trainings, trainings_of
from common.reproduce.downloads import downloads_of
from common.reproduce.dry_run import in_bytes
from common.reproduce.prepare import open_data
from common.runs.folder import RunFolder
from common.train.hardware import name_of
from common.train.trainer import build_trainer, require_ranks

MOST_CPU_FLOPS = 1e14  # a quarter of an hour of a laptop

Check = tuple[str, Callable[[], str]]  # its topic, and what runs it


class Checks:
    """The checks of a plan, in the order in which they must run.

    Args:
        piloted: the trainings that the pilot will time, for `steps` steps each.
    """

    def __init__(
        self, jobs: list[Job], costs: Costs, piloted: list[TrainingConfig], steps: int
    ) -> None:
        self.jobs, self.costs, self.piloted, self.steps = jobs, costs, piloted, steps
        self.paper, self.launcher = costs.paper, costs.launcher
        self.has_devices = False
        self.cached_downloads = 0  # bytes, in the Hub's cache

    def __iter__(self) -> Iterator[Check]:
        yield "devices", self.devices
        if self.has_devices:
            yield "kernels", self.kernels
        for download in downloads_of(self.paper, self.jobs, self.launcher):
            yield "download", partial(self.access, download)
        yield "disk", self.disk

    def devices(self) -> str:
        found = dict.fromkeys(map(self._devices_of, self.piloted))
        self.has_devices = True
        return "; ".join([*found, f"torch {torch.__version__}"])

    def kernels(self) -> str:
        sound: set[str] = set()
        for config in self.piloted:
            trainer = build_trainer(config.trainer)
            device, is_mixed = trainer.strategy.root_device, trainer.precision.startswith("bf16")
            with torch.autocast(device.type, torch.bfloat16, enabled=is_mixed):
                sound.update(self.paper.check_kernels(config, device))
        torch.cuda.empty_cache()  # the steps may run in other processes
        if not sound:
            return "only torch's own are used"
        return f"{', '.join(sorted(sound))}: outputs and gradients match plain torch"

    def access(self, download: Download) -> str:
        if not is_offline_mode():
            size = download.size()
            self.cached_downloads += 0 if download.is_corpus else size
            return f"{download.name}: {in_bytes(size)}"
        download.fetch()
        for config in longest_trainings(self.jobs, self.launcher) if download.is_corpus else ():
            source, tokenizer = open_data(self.paper, config)
            source.prepare(tokenizer, config.samples)
        return f"{download.name}: cached"

    def disk(self) -> str:
        needs: dict[int, list[tuple[str, Path, int]]] = defaultdict(list)  # by file system
        for what, folder, size, fix in self._writes():
            existing = next(p for p in (folder, *folder.absolute().parents) if os.path.lexists(p))
            if not (existing.is_dir() and os.access(existing, os.W_OK)):
                raise UserError(
                    f"{existing} is a file, or read-only.", f"Set {fix} to another folder."
                )
            needs[existing.stat().st_dev].append((f"{what} ({fix})", existing, size))
        found = []
        for shared in needs.values():
            needed, free = sum(size for *_, size in shared), shutil.disk_usage(shared[0][1]).free
            parts = " + ".join(f"{in_bytes(size)} for {what}" for what, _, size in shared)
            found.append(f"{parts}, and {in_bytes(free)} are free at {shared[0][1].absolute()}")
            if needed > free:
                fix = "Free some space, or move one of these to another disk."
                raise UserError(f"The plan needs {found[-1]}.", fix)
        return "; ".join(found) or "the plan trains nothing"

    def _writes(self) -> Iterator[tuple[str, Path, int, str]]:
        """Yield what the plan still writes: its name, folder and bytes, and the key to move it."""
        runs: Counter[Path] = Counter()
        for config in trainings_of(self.jobs, self.launcher).values():
            run = RunFolder(config.out)
            run.require_writable()
            runs[run.path.parent] += max(0, self.costs.size(config).disk - _bytes_in(run.path))
        yield from (("the runs", folder, size, "out=") for folder, size in runs.items())
        for folder, size in self.costs.token_caches(self.jobs).items():
            if (missing := size - _bytes_in(folder / "tokens")) > 0:
                yield "the token cache", folder, missing, "data.cache_dir="
        if self.cached_downloads:
            yield "the downloads", Path(constants.HF_HUB_CACHE), self.cached_downloads, "HF_HOME"

    def _devices_of(self, config: TrainingConfig) -> str:
        trainer = build_trainer(config.trainer)
        require_ranks(trainer)
        device, count = trainer.strategy.root_device, trainer.num_devices * trainer.num_nodes
        try:
            torch.ones(8, 8, device=device).square().sum().item()
        except RuntimeError as error:
            raise UserError(
                f"torch cannot compute on {device}: {first_line(error)}.",
                "Check with nvidia-smi that it is free, and install a torch that is built for it.",
            ) from None
        if device.type == "cpu" and config.trainer.accelerator == "auto":
            flops = self.costs.size(config).flops * self.steps / config.trainer.max_steps
            if flops > MOST_CPU_FLOPS:
                raise UserError(
                    f"This machine has no GPU, and the pilot's steps take {flops:.1e} FLOPs.",
                    "Run it on a node with GPUs, or set trainer.accelerator=cpu to wait for them.",
                )
        memory = f" with {(memory_of(device) or 0) / 1e9:.0f} GB"
        idle = torch.cuda.device_count() - trainer.num_devices if device.type == "cuda" else 0
        unused = f", leaving {idle} of this node's GPUs idle" if idle > 0 else ""
        return f"{count} x {name_of(device)}{memory}, in {trainer.precision}{unused}"


def _bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
