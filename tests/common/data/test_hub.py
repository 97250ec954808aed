"""What the Hub refuses is named by its cause."""

import pytest
from huggingface_hub import constants

from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.tasks.benchmarks import load_rows
from common.tasks.haystack import Haystack
from tests.fake_hub import fake_hub
from tests.sources import source_of

GATED, EXPIRED = {"X-Error-Code": "GatedRepo"}, {"X-Error-Message": "User Access Token is expired"}
INVALID = {"X-Error-Message": "Invalid credentials in Authorization header"}


def fineweb_source(cache):
    settings = {"context": 8, "validation_samples": 1, "validation_share": 0.1, "cache_dir": cache}
    return source_of("fineweb", revision="a" * 40, **settings)


@pytest.mark.parametrize(
    ("refusal", "token", "cause"),
    [
        ((401, GATED), None, "it is gated"),
        ((403, GATED), "hf_made_up", "it is gated"),
        ((401, EXPIRED), "hf_made_up", "your token has expired"),
        # Over https, the client takes any 401 for this.
        ((401, EXPIRED | {"X-Error-Code": "RepoNotFound"}), "hf_made_up", "your token has expired"),
        ((401, INVALID), "hf_made_up", "your token has expired or is not valid"),
        ((401, {}), None, "it is private or does not exist"),
        ((403, {}), "hf_made_up", "has no access"),
    ],
)
def test_each_download_names_the_cause(fineweb, tmp_path, use_hub, refusal, token, cause):
    with fake_hub(fineweb) as (address, _):
        use_hub(address)
        fineweb_source(tmp_path / "listed").shards()
    downloads = (
        lambda: fineweb_source(tmp_path / "new").shards(),
        lambda: fineweb_source(tmp_path / "listed").prepare(Tokenizer("bytes"), 1),
        lambda: load_rows("piqa"),
        lambda: Haystack("essays").prose,
    )
    with fake_hub(fineweb, refusal=refusal) as (address, _):
        use_hub(address, token)
        for download in downloads:
            with pytest.raises(UserError, match=f"(?s){cause}.*hf auth login") as error:
                download()
            assert not any(word in str(error.value) for word in ("network", "hf_made_up"))


def test_a_damaged_list_of_files_is_fetched_again_unless_offline(
    fineweb, tmp_path, use_hub, monkeypatch
):
    with fake_hub(fineweb) as (address, _):
        use_hub(address)
        names = [shard.name for shard in fineweb_source(tmp_path).shards()]
        next(tmp_path.rglob("100BT.json")).write_text('{"format": 1, "fi')
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            with pytest.raises(UserError, match="offline mode is on"):
                fineweb_source(tmp_path).shards()
        assert [shard.name for shard in fineweb_source(tmp_path).shards()] == names
