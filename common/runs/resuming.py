"""The run, export or checkpoint that `init_from` or `resume_from` names. It is only ever read."""

from dataclasses import dataclass
from pathlib import Path

from common.base.hashing import digest
from common.config.stored import differences, flatten
from common.config.training import TrainingConfig
from common.config.values import Values
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.runs.cards import origin_of
from common.runs.folder import RunFolder, run_of_checkpoint

# What a branch may change. The optimizer's other keys are part of its saved state.
BRANCH_KEYS = (
    "init_from",
    "resume_from",
    "trainer.max_steps",
    "trainer.precision",
    "trainer.gradient_clip_val",
    *(f"optimizer.{key}" for key in ("lr", "schedule", "warmup", "warmup_steps", "decay")),
    "optimizer.final_lr_share",
)


@dataclass(frozen=True)
class Parent:
    key: str  # `init_from` or `resume_from`
    path: Path

    @classmethod
    def of(cls, config: TrainingConfig) -> "Parent | None":
        if config.resume_from:
            return cls("resume_from", Path(config.resume_from).expanduser())
        return cls("init_from", Path(config.init_from).expanduser()) if config.init_from else None

    def __str__(self) -> str:
        return f"{self.key}={self.path}"

    @property
    def is_resumed(self) -> bool:
        return self.key == "resume_from"

    @property
    def run(self) -> RunFolder:
        """An export is a folder with no record."""
        return run_of_checkpoint(self.path, must_exist=False) or RunFolder(self.path)

    def require_apart(self, out: RunFolder) -> None:
        folder, run = out.path.resolve(), self.run
        if folder == run.path.resolve() or any(
            folder.is_relative_to(part.resolve()) for part in (run.model, run.checkpoints)
        ):
            raise UserError(f"out={out.path} would change the parent.", "Choose a new out=.")

    def require_branch(self, config: TrainingConfig) -> None:
        """Refuse a config that would not go on with the parent's model, optimizer and data."""
        if not self.run.record():
            raise UserError(
                f"{self} is neither a run nor one of its checkpoints.",
                "Give a run, or a file in its checkpoints/. For an export, give it as init_from=.",
            )
        changed = differences(self.run.config(), config.given())
        if changed := [line for line in changed if line.partition(":")[0] not in BRANCH_KEYS]:
            raise UserError(
                "\n  ".join([f"{self} was trained with another config:", *changed]),
                "Give those keys the parent's values, or take only its weights with init_from=.",
            )

    def require_fit(self, theirs: Values, ours: Values) -> None:
        """Refuse a parent that differs from this model in any of these named values."""
        changed = [
            f"{name}: {theirs.get(name)} there, {ours.get(name)} here"
            for name in {**ours, **theirs}
            if theirs.get(name) != ours.get(name)
        ]
        if changed:
            more = [f"and {len(changed) - 8} more"] if len(changed) > 8 else []
            raise UserError(
                "\n  ".join([f"{self} does not fit this model:", *changed[:8], *more]),
                "Give those keys the parent's values.",
            )

    def describe(self, step: int | None) -> Values:
        """Return the child's record of its parent. `recipe` does not depend on the seed."""
        record = self.run.record()
        facts = {"key": self.key, "path": str(self.path), "id": record.get("id"), "step": step}
        facts["origin"] = origin_of(self.path)
        if not record:
            return facts
        keys = {k: v for k, v in flatten(self.run.config()).items() if not _is_lineage(k)}
        return facts | {"recipe": digest([keys, step, (record.get("parent") or {}).get("recipe")])}


def tokenizer_facts(tokenizer: Tokenizer) -> Values:
    """Weights depend on what each token id stands for."""
    code = digest(sorted(tokenizer.backend.get_vocab().items()))[:8]
    return {"tokenizer": f"{tokenizer.vocab_size:,} tokens ({code})"}


def _is_lineage(key: str) -> bool:
    return key.endswith("seed") or key in ("init_from", "resume_from")
