import gc
import os
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from huggingface_hub import constants

import mone
from common.base.device import keep_freed_memory
from common.base.products import fast_products
from mone.cli import main as mone_main
from proteus.cli import main
from tests.helpers import documents, write_jsonl


def pytest_collection_modifyitems(items):
    """A test of minutes goes first, or the other workers end up waiting for it."""
    items.sort(key=lambda item: item.get_closest_marker("first") is None)


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory, pytestconfig):
    """Keep the user's caches out of it, and give each test process one core."""
    folder = tmp_path_factory.mktemp("cache")
    os.environ["PROTEUS_MONE_CACHE"] = str(folder / "tokens")
    (folder / "tokens").mkdir()
    (folder / "tokens/kernels").symlink_to(pytestconfig.cache.mkdir("kernels"))  # compiled once
    os.environ["HF_MODULES_CACHE"] = str(folder / "modules")
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    keep_freed_memory()  # as a command does
    gc.freeze()  # or each full collection goes through all that the libraries have imported


@pytest.fixture
def loops_products():
    """Multiply as the training loop does for a pretrained backbone."""
    with fast_products(torch.device("cpu"), tokens=2048, width=576):
        yield


@pytest.fixture
def run_command(capfd):
    """Run a command in this process, and check its exit status."""

    def run(program, arguments, status):
        capfd.readouterr()
        result = Result(program([str(argument) for argument in arguments]), *capfd.readouterr())
        assert result.status == status, result.err
        assert "Traceback" not in result.err
        return result

    return run


@pytest.fixture
def proteus_command(run_command):
    return lambda *arguments, status=0: run_command(main, arguments, status)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("corpus") / "corpus.jsonl", documents(300))


@pytest.fixture(scope="session")
def micro(corpus):
    """The arguments of a run that takes a second."""
    on_cpu = "trainer.accelerator=cpu"
    return ("train", "size=micro", "data=local", f"data.path={corpus}", on_cpu)


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, micro):
    out = tmp_path_factory.mktemp("run") / "titans"
    assert main([*micro, "schedule.blocks=4", f"out={out}"]) == 0
    return out


@pytest.fixture(scope="session")
def quick():
    """The arguments of a run that takes seconds, and learns nothing to speak of."""
    sizes = ("backbone.hidden_size=32", "backbone.steps=3", "trainer.max_steps=6")
    sizes += ("init.samples=8",)
    data = ("data.batch_size=6", "data.validation_samples=3", "trainer.accelerator=cpu")
    return ("train", "recipe=tiny", *sizes, *data)


@pytest.fixture(scope="session")
def mone_run(tmp_path_factory, quick):
    out = tmp_path_factory.mktemp("mone") / "run"
    assert mone_main([*quick, f"out={out}"]) == 0
    return out


@pytest.fixture(scope="session")
def reader(mone_run):
    return mone.load(mone_run)


@pytest.fixture
def mone_command(run_command):
    return lambda *arguments, status=0: run_command(mone_main, arguments, status)


@pytest.fixture
def fineweb(tmp_path):
    folder = tmp_path / "fineweb" / "sample" / "100BT"
    folder.mkdir(parents=True)
    for shard in range(4):
        texts = documents(35, seed=shard)
        same = {"dump": "CC-MAIN-2024-10", "url": "", "date": "", "file_path": "", "language": "en"}
        same |= {"language_score": 0.9, "token_count": 50}
        rows = [{"text": text, "id": f"<urn:{shard}:{i}>"} | same for i, text in enumerate(texts)]
        pq.write_table(pa.Table.from_pylist(rows), folder / f"000_0000{shard}.parquet")
    return tmp_path / "fineweb"


@pytest.fixture
def use_hub(tmp_path, monkeypatch):
    import datasets  # which takes a second, and few tests need

    def use(address, token=None):
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        ours = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        ours |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_TOKEN_PATH": str(tmp_path / "token")}
        for name, value in (ours | {"HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(constants, name, value)
        ours = {"HF_ENDPOINT": address, "HF_DATASETS_CACHE": tmp_path / "datasets"}
        # `datasets` would report each load to one server, and ask another about the dataset.
        ours |= {"HF_UPDATE_DOWNLOAD_COUNTS": False, "USE_PARQUET_EXPORT": False}
        for name, value in (ours | {"HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(datasets.config, name, value)
        monkeypatch.setenv("HF_TOKEN", token or "")
        # transformers keeps one client, with the address at which it was first used.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)

    return use
