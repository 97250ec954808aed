"""`mone export`: the trained parts with a model card, in a folder that `mone.load` opens."""

import shutil
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.eval.results import Results
from common.files import new_folder
from common.run_folder import RunFolder
from mone.loading import DESCRIPTION, TINY, load, own_backbone, read_description

CARD = """\
---
tags:
- mone
---

# MoNe on {backbone}

The trained parts of a [MoNe](https://arxiv.org/abs/2608.17616) memory: {parameters:,} parameters on
{layers} layers of a frozen backbone, with segments of {segment} tokens. {where}

Install the proteus-mone package from its repository, and then:

```python
import mone

reader = mone.load("path/to/this/folder")
memory = reader.write(text)
print(reader.ask(memory, question))
```

It was trained on generated tasks ({tasks}), and on no other kind of question.
"""
BASELINE_CARD = """\
# LoRA on {backbone}

MoNe's in-context baseline: {parameters:,} parameters of adapters on {layers} layers, trained on
generated tasks ({tasks}). It has no memory. {where}

With the proteus-mone package, `mone eval run=path/to/this/folder method=lora` scores it.
"""


def command(config: dict[str, Any]) -> None:
    if config["run"] is None or config["out"] is None:
        raise UserError("Export needs a run and a folder.", "Add run=runs/m out=export/m.")
    print(export(config["run"], config["out"]))


def export(run: str | Path, out: str | Path) -> Path:
    """Write the trained parts of `run` to the new or empty folder `out`, and return its path."""
    reader, source = load(run), RunFolder(run).final_model(DESCRIPTION, "mone")
    model, is_tiny = reader.model, reader.backbone == TINY
    saved = read_description(source)
    card = (CARD if model.memories else BASELINE_CARD).format(
        tasks=", ".join(dict.fromkeys(saved["data"]["tasks"])),
        backbone=Path(reader.backbone).name,
        parameters=sum(tensor.numel() for tensor in model.trained_tensors().values()),
        layers=len(model.layers),
        segment=model.settings.segment,
        where="The backbone is in `backbone/`." if is_tiny else "`mone.json` names the backbone.",
    )
    haystack = saved["data"]["haystack"]
    rows = [row for row in Results(RunFolder(run).path).rows() if row["metric"] == "match"]
    if rows := [
        r for r in rows if r["settings"]["not_ruler"].get("haystack", "essays") == haystack
    ]:
        card += "\n| Task | Tokens | Method | Match | Examples |\n|---|---|---|---|---|\n"
        card += "".join(
            "| {task} | {length} | {method} | {value:.2f} | {n} |\n".format(**r) for r in rows
        )
        card += "\nThe tasks may be easier than RULER's: see `data` in `mone.json`.\n"
    with new_folder(out) as folder:
        shutil.copytree(source, folder)
        if is_tiny:
            shutil.copytree(own_backbone(source), folder / "backbone", dirs_exist_ok=True)
        (folder / "README.md").write_text(card, encoding="utf-8")
    return Path(out)
