"""Commands whose examples, fingerprints, losses and predictions must never move by accident.

`python -m tests.pinned` prints what tests/fixtures/pinned.json holds. The commands run in the
folder of `make_inputs`, since a row's settings hold the paths as they were given.
"""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

import mone
import proteus
from common.base.hashing import digest
from common.runs.folder import RunFolder
from common.runs.results import STATE_BYTES, Results
from tests.helpers import FIXTURES, ROOT
from tests.small_models import save_model

LLAMA = "llama"
NEEDLES = (
    "eval=niah_fwe eval.lengths=200 data.wording=bare data.haystack=words data.max_new_tokens=6"
)
NEEDLES += " data.fwe_vocabulary=8"
STAND_INS = "eval.stand_ins=always eval.controls=true"
COPYING = f"--config-dir {ROOT / 'examples/copying'} eval=copying eval.controls=true"
RAG = "method=rag method.encoder=v1/mone_run/backbone method.chunk=16 method.k=[1,3]"
EVALUATIONS = {
    "needles": (proteus, f"hf={LLAMA} {NEEDLES} eval.controls=true"),
    "export": (proteus, f"run=v1/proteus_export {NEEDLES}"),
    "longbench": (proteus, f"hf={LLAMA} eval=longbench eval.tasks=hotpotqa {STAND_INS}"),
    "longbench cut": (
        proteus,
        f"hf={LLAMA} eval=longbench eval.tasks=hotpotqa eval.lengths=101 {STAND_INS}",
    ),
    "recall": (proteus, f"hf={LLAMA} eval=recall_qa eval.tasks=swde {STAND_INS}"),
    "recall cut": (
        proteus,
        f"hf={LLAMA} eval=recall_qa eval.tasks=fda eval.lengths=60 {STAND_INS}",
    ),
    "copying": (proteus, f"hf={LLAMA} {COPYING}"),
    "mone": (mone, "run=v1/mone_run eval=niah_fwe eval.controls=true"),
    "icl": (mone, "run=v1/mone_run method=icl eval.seed=2"),
    "echo": (mone, "run=v1/mone_run method=echo eval=fwe"),
    "rag": (mone, f"run=v1/mone_run {RAG}"),
}
SMALL = "data.batch_size=3 data.validation_samples=3 trainer.max_steps=2 trainer.accelerator=cpu"
SMALL += " trainer.log_every_n_steps=1"
SHARED_ADAPTERS = (
    "memory.token_gate=false memory.rope=false memory.own_adapters=false "
    "memory.adapted_layers=null init.name=random init.rate=0.3 init.gate=1 "
    "same_final_lr=false"
)
SIMPLE_UPDATE = (
    "memory.layers=1 memory.read_while_writing=false memory.adapt_while_writing=false "
    "memory.momentum=false memory.renormalize_output=false loss.sparsity=0.05 "
    "adapter_lr_share=0.5 optimizer.lr=0.01 optimizer.weight_decay=0"
)
ON_LLAMA = (
    f"backbone.name={LLAMA} data.context=200 data.min_context=170 data.length_step=10 "
    "data.wording=bare data.haystack=words data.max_new_tokens=6 "
    "data.fwe_vocabulary=8 data.questions=2 "
    "data.easy_samples=1 data.easy_context=120 memory.segment=64 memory.heads=2 memory.rank=2 "
    f"memory.alpha=2 optimizer.lr=0.02 {SHARED_ADAPTERS}"
)
TRAININGS = {
    "tiny": (
        f"recipe=tiny backbone.hidden_size=16 backbone.steps=2 {SHARED_ADAPTERS} {SIMPLE_UPDATE}",
        "mone",
    ),
    "lagged": (f"{ON_LLAMA} memory.key_lags=[0,2] memory.local_positions=false", "mone"),
    "lora": (f"{ON_LLAMA} method=lora", "lora"),
}


def make_inputs(folder):
    """The released runs, and a Llama whose weights are so large that every token matters."""
    (folder / "v1").symlink_to(FIXTURES / "v1")
    save_model(folder / LLAMA, AutoTokenizer.from_pretrained(FIXTURES / "v1/mone_chat/llama"))
    return folder


def scored(out, same_weights):
    """Each file of samples with the settings of its rows, and the examples' other facts hashed."""
    results, found = Results(out), {}
    hidden = () if same_weights else ("model",)  # computed weights' last bits vary by processor
    for row in results.rows():
        # The pinned samples are older than this fact, and all their others must stay as they were.
        samples = [{k: v for k, v in s.items() if k != STATE_BYTES} for s in results.samples(row)]
        found[f"{row['task']} {row['method']} {row['length']}"] = {
            "settings": {k: v for k, v in row["settings"].items() if k not in hidden},
            "predictions": [sample["prediction"] for sample in samples],
            "samples": digest([json.dumps(sample, sort_keys=True) for sample in samples]),
        }
    return found


def evaluated(name, inputs, out):
    package, arguments = EVALUATIONS[name]
    with contextlib.chdir(inputs):
        package.run("eval", *arguments.split(), "eval.samples=3", "device=cpu", f"out={out}")
    return scored(out, same_weights="run=v1" in arguments)


def trained(name, inputs, out):
    arguments, method = TRAININGS[name]
    with contextlib.chdir(inputs):
        mone.run("train", *arguments.split(), *SMALL.split(), f"out={out}")
    mone.run("eval", f"run={out}", f"method={method}", "eval.samples=3", "device=cpu")
    run = RunFolder(out)
    return {
        "fingerprint": run.record()["data_fingerprint"],
        "targets": [run.config()[group]["_target_"] for group in ("data", "method")],
        "losses": [row[k] for row in run.metrics() for k in ("train/loss", "val/loss") if k in row],
        "scored": scored(out, same_weights=False),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        os.environ["PROTEUS_MONE_CACHE"] = folder
        inputs = make_inputs(Path(folder))
        values = {
            "evaluations": {n: evaluated(n, inputs, inputs / "results" / n) for n in EVALUATIONS},
            "trainings": {n: trained(n, inputs, inputs / "runs" / n) for n in TRAININGS},
        }
    print(json.dumps(values, indent=1))
