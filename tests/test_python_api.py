"""The packages as a notebook uses them."""

import subprocess

import pytest

import mone
import proteus
from common.errors import UserError
from tests.helpers import FIXTURES, python


def test_a_sweep_is_trained_evaluated_and_read_with_no_subprocess(
    micro, finished_run, tmp_path, monkeypatch
):
    def refuse(command, *arguments, **options):
        assert "proteus" not in command and "mone" not in command, command
        return start(command, *arguments, **options)

    start = subprocess.Popen  # the compiler and git are still run
    monkeypatch.setattr(subprocess, "Popen", refuse)
    runs = proteus.run(
        *micro, "-m", "schedule.blocks=1,4", "trainer.max_steps=3", f"out={tmp_path}"
    )
    assert runs == [tmp_path / "schedule.blocks=1", tmp_path / "schedule.blocks=4"]
    for run in runs:
        assert proteus.run("eval", f"run={run}", "eval=perplexity", "eval.samples=2") == [run]
    on_many = ("trainer=ddp", "trainer.devices=8", "data.batch_size=8", "dry_run=true")
    proteus.run(*micro, "-m", *on_many, "seed=0,1", f"out={tmp_path / 'planned'}")
    frame = proteus.results(tmp_path)
    bits = frame[frame.metric == "bits_per_byte"].set_index("schedule.blocks").value
    assert sorted(bits.index) == [1, 4] and bits[1] != bits[4] and (bits > 1).all()
    assert len(frame[frame.task == "validation"]) == 2
    with pytest.raises(UserError, match="max_steps"):
        proteus.run(*micro, "trainer.max_step=3")


def test_mone_has_the_same(mone_run, tmp_path):
    assert mone.run("export", f"run={mone_run}", f"out={tmp_path}/e") == [tmp_path / "e"]
    frame = mone.results(FIXTURES / "v1/mone_run")
    assert set(frame[frame.task == "fwe"].metric) == {"match", "strict"}
    assert set(frame["backbone.name"]) == {"tiny"} and mone.__version__ == proteus.__version__


@pytest.mark.parametrize(
    "imports",
    [
        "import proteus; assert 'torch' not in sys.modules",
        "import proteus.cache",
        pytest.param("import transformers, proteus", marks=pytest.mark.slow),
        pytest.param("import proteus, peft", marks=pytest.mark.slow),
    ],
)
def test_importing_proteus_registers_its_models_in_any_order(imports):
    load = f"AutoModelForCausalLM.from_pretrained({str(FIXTURES / 'v1/models/comba')!r})"
    python("-c", f"import sys; {imports}; from transformers import AutoModelForCausalLM; {load}")
