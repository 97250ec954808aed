import pytest

import mone
from mone.cli import main


@pytest.fixture(scope="session")
def quick():
    """The arguments of a run that takes seconds, and learns nothing to speak of."""
    sizes = ("backbone.hidden_size=32", "backbone.steps=3", "trainer.max_steps=6")
    data = ("data.batch_size=6", "data.validation_samples=3", "trainer.accelerator=cpu")
    return ("train", "backbone=tiny", *sizes, *data)


@pytest.fixture(scope="session")
def mone_run(tmp_path_factory, quick):
    out = tmp_path_factory.mktemp("mone") / "run"
    assert main([*quick, f"out={out}"]) == 0
    return out


@pytest.fixture(scope="session")
def reader(mone_run):
    return mone.load(mone_run)


@pytest.fixture
def mone_command(run_command):
    return lambda *arguments, status=0: run_command(main, arguments, status)
