import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants

from tests.helpers import documents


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
    def use(address, token=None):
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        ours = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        ours |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_TOKEN_PATH": str(tmp_path / "token")}
        for name, value in (ours | {"HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(constants, name, value)
        ours = {"HF_ENDPOINT": address, "HF_DATASETS_CACHE": tmp_path / "datasets"}
        for name, value in (ours | {"HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(datasets.config, name, value)
        monkeypatch.setenv("HF_TOKEN", token or "")

    return use
