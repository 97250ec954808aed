"""`proteus export`: a folder for transformers, its pipelines and lm-evaluation-harness."""

from pathlib import Path
from typing import Any

from common.errors import UserError
from common.files import new_folder
from common.run_folder import RunFolder
from proteus.loading import load, model_folder
from proteus.model import ProteusForCausalLM

CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags:
- proteus
---

# {title}

A language model trained with proteus-mone, which implements
[Proteus](https://arxiv.org/abs/2608.16844). It continues text, and is not tuned to follow
instructions.

| | |
|---|---|
{table}

## Use

Install the proteus-mone package from its repository: the code in this folder imports it.

```python
from transformers import pipeline

generate = pipeline("text-generation", "path/to/this/folder", trust_remote_code=True)
print(generate("It was", max_new_tokens=50)[0]["generated_text"])
```

After `import proteus`, `trust_remote_code` is not needed.
"""


def command(config: dict[str, Any]) -> None:
    if config["run"] is None or config["out"] is None:
        raise UserError("Export needs a run and a folder.", "Add run=runs/a out=export/a.")
    print(export(config["run"], config["out"]))


def export(run: str | Path, out: str | Path) -> Path:
    """Write the model of `run` to the new or empty folder `out`, and return its path."""
    model, tokenizer = load(run)
    card = _model_card(model, RunFolder(model_folder(run).parent))
    with new_folder(out) as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        (folder / "README.md").write_text(card, encoding="utf-8")
    return Path(out)


def _model_card(model: ProteusForCausalLM, run: RunFolder) -> str:
    """Describe the model and its training. Local paths stay out, as a card gets published."""
    config, schedule = model.config, model.model.schedule
    name = "hope" if config.periods else config.mixer
    unit = "training steps" if config.periods else "positions"
    blocks = f"{schedule.blocks} blocks, {schedule.name}, over {schedule.horizon:,} {unit}"
    facts = {
        "Parameters": f"{model.num_parameters():,}",
        "Layers x width": f"{config.num_hidden_layers} x {config.hidden_size}",
        "Schedule": blocks if schedule.blocks > 1 else "none: a base model",
        "Training context": f"{config.max_position_embeddings:,} tokens",
        "Vocabulary": f"{config.vocab_size:,} tokens",
    }
    if run.record() and (metrics := run.metrics()):
        facts["Data source"] = run.config()["data"]["_target_"].rpartition(".")[2]
        facts["Trained on"] = f"{metrics[-1]['tokens']:,} tokens"
        if "val/loss" in metrics[-1]:
            facts["Validation loss"] = f"{metrics[-1]['val/loss']:.4f} nats per token"
    table = "\n".join(f"| {key} | {value} |" for key, value in facts.items())
    return CARD.format(title=f"{name} with Proteus" if schedule.blocks > 1 else name, table=table)
