import pyarrow as pa
import pyarrow.parquet as pq
import pytest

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
