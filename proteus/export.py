"""`proteus export`: a folder for transformers, its pipelines and lm-evaluation-harness."""

from pathlib import Path
from typing import Any

from common.base.atomic import new_folder
from common.base.checksums import add_checksums
from common.base.markdown import escaped, table_lines, table_rows
from common.base.schedule import Schedule
from common.config.data import Data
from common.config.values import Values
from common.config.verbs import ExportConfig
from common.runs.cards import earlier_trainings, header_of, read_card, run_of, write_card
from common.runs.checkpoints import read_checkpoint
from common.runs.folder import run_of_checkpoint
from proteus.loading import load, model_folder
from proteus.pretrained.attaching import FAMILIES, masking_of
from proteus.pretrained.saving import recorded

HEADER = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["proteus"]}
CARD = """\
# {title}

A model trained with proteus-mone, which implements
[Proteus](https://arxiv.org/abs/2608.16844). {purpose}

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
OF_THE_RUN = ("Data source", "Trained on", "Validation loss")


def command(config: ExportConfig) -> None:
    print(export(config.run, config.out))


def export(run: str | Path, out: str | Path) -> Path:
    """Write the model of `run` to the new or empty folder `out`, and return its path."""
    source = Path(run).expanduser() if run_of_checkpoint(run) else model_folder(run)
    header = HEADER | header_of(source)
    with new_folder(out, last="config.json") as folder:  # which refuses `out` before the loading
        model, tokenizer = load(run)
        model.save_pretrained(folder)
        add_checksums(folder)
        tokenizer.save_pretrained(folder)
        write_card(folder, header, _model_card(model, source, header), source)
    return Path(out)


def _model_card(model: Any, source: Path, header: Values) -> str:
    config = model.config
    if masking := masking_of(model):
        name, schedule, unit = FAMILIES[config.model_type][0], masking.schedule, "positions"
        context = recorded(config).get("context") or schedule.horizon
    else:
        name = "hope" if config.periods else escaped(" + ".join(config.mixers))
        schedule, context = model.model.schedule, config.max_position_embeddings
        unit = "training steps" if config.periods else "positions"
    facts = {
        "Parameters": f"{model.num_parameters():,}",
        "Layers x width": f"{config.num_hidden_layers} x {config.hidden_size}",
        "Schedule": _describe(schedule, unit),
        "Training context": f"{context:,} tokens",
        "Vocabulary": f"{config.vocab_size:,} tokens",
    }
    if not masking and config.attention_window:
        facts["Attention window"] = f"{config.attention_window:,} tokens"
    facts |= _training_facts(source)
    purpose = _purpose(facts.get("Data source"))
    if earlier := earlier_trainings(header):
        facts["Earlier training"] = earlier
        counts = [each.get("tokens") for each in header["trainings"]]
        if all(isinstance(count, int) for count in counts):
            facts["Trained on"] = f"{sum(counts):,} tokens in all"
        elif isinstance(counts[-1], int):
            facts["Trained on"] = f"{counts[-1]:,} tokens, after its earlier training"
        if len({str(each.get("data")) for each in header["trainings"]}) > 1:
            purpose = "What it does depends on its earlier training too."
    if masking:
        base = escaped(str(header.get("base_model", f"a pretrained {name}")))
        purpose = f"It continues the training of {base}, whose licence applies to it."
    return CARD.format(
        title=f"{name} with Proteus" if schedule.blocks > 1 else name,
        purpose=purpose,
        table=table_lines([list(fact) for fact in facts.items()]),
    )


def _describe(schedule: Schedule, unit: str) -> str:
    if schedule.blocks == 1:
        return "none: a base model"
    text = f"{schedule.blocks} blocks, {escaped(schedule.name)}, over {schedule.horizon:,} {unit}"
    text += f", along the {schedule.axis}" * (schedule.axis != "keys")
    return text + ", renormalized" * schedule.renormalize


def _training_facts(source: Path) -> dict[str, str]:
    if run := run_of_checkpoint(source):
        saved = read_checkpoint(source)
        rows = (row for row in run.metrics() if row["step"] == saved["global_step"])
        last = next(rows, {"tokens": saved["tokens"]})
    elif run := run_of(source):
        last = (run.metrics() or [{}])[-1]
    else:
        rows_of_card = table_rows(read_card(source))
        return {row[0]: row[1] for row in rows_of_card if row[1:] and row[0] in OF_THE_RUN}
    data = run.training().data
    name = data.card_name() if data.titles else f"A custom source, {escaped(data.target)}"
    facts = {"Data source": name}
    if "tokens" in last:
        facts["Trained on"] = f"{last['tokens']:,} tokens"
    if "val/loss" in last:
        scored = "token" if data.is_text else "scored token"
        facts["Validation loss"] = f"{last['val/loss']:.4f} nats per {scored}"
    return facts


def _purpose(source: str | None) -> str:
    """An export records its source only by its name on the card."""
    is_text = {title: kind.is_text for kind in Data.kinds() for title in kind.titles}
    if is_text.get(source or ""):
        return "It continues text, and is not tuned to follow\ninstructions."
    if is_text.get(source or "") is False:
        return "It was trained on random key-value pairs, and has\nseen no text."
    if source is None:
        return "Its training data is not recorded."
    return f"What it does depends on its {'mixture' if source in is_text else 'custom data'}."
