"""FineWeb, from the Hub or from a folder with its layout."""

import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

from filelock import FileLock
from huggingface_hub import HfApi, RepoFile, get_hf_file_metadata, hf_hub_download, hf_hub_url

from common.base.atomic import write_json, writing
from common.base.files import read_json, require_format
from common.config import data
from common.config.values import Values
from common.data.documents import kind_of, read_documents
from common.data.hub import Download, fetch_error, http_status
from common.data.packed import BYTES_PER_TOKEN, PackedText
from common.data.retry import retried
from common.data.rules import RULES, DataRules
from common.data.shards import Shard, find_files, local_shards
from common.data.tokenizer import Tokenizer
from common.errors import UserError

T = TypeVar("T")
DEFAULT_SUBSET = "sample-100BT"
LISTING_FORMAT = PIN_FORMAT = 1
COMMIT = re.compile(r"[0-9a-f]{40}")


class FineWeb(PackedText):
    """Fetches and tokenizes one parquet file after another, until the run has enough.

    A branch on the Hub stays at the commit where `prepare_ahead` last found it.
    """

    reads_on_demand = True

    def __init__(self, keys: data.FineWeb, rules: DataRules = RULES) -> None:
        super().__init__(keys, rules)
        self.path, self.subset, self.revision = keys.path, keys.subset, str(keys.revision)
        name = keys.subset or DEFAULT_SUBSET
        is_sample = name.startswith("sample-")
        self.prefix = name.replace("-", "/", 1) if is_sample else f"data/{name}"

    def prepare_ahead(self, tokenizer: Tokenizer, train_samples: int, workers: int) -> str:
        if self._is_on_hub() and not COMMIT.fullmatch(self.revision):
            ask = partial(HfApi().dataset_info, self.path, revision=self.revision, expand=["sha"])
            commit = self._from_hub(ask, is_known_up=False).sha
            with writing(self._pin(), "Give another folder with data.cache_dir=."):
                self._pin().parent.mkdir(parents=True, exist_ok=True)
                write_json(self._pin(), {"format": PIN_FORMAT, "commit": commit})
        return super().prepare_ahead(tokenizer, train_samples, workers)

    def shards(self) -> list[Shard]:
        if not self._is_on_hub():
            return local_shards(self._local_files(), self.column, size=0, rules=self.rules)
        self._follow_pin()
        return [
            Shard(Path(name).name, [self.column, blob], partial(self._fetch, name, blob))
            for name, blob in self._hub_files()
        ]

    def downloads(self, train_samples: int) -> list[Download]:
        if not self._is_on_hub():
            return []
        name = f"the corpus {self.path} ({self.subset or DEFAULT_SUBSET}), as far as it is read"
        size = partial(self._from_hub, partial(self._hub_bytes, train_samples), is_known_up=False)
        return [Download(name, size, fetch=lambda: None, is_corpus=True)]

    def _hub_bytes(self, train_samples: int) -> int:
        """Estimate how many of the files a run reads, and return their size."""
        files = self._parquet_files()
        if files:  # anyone may list a gated dataset, so ask for a file
            where = {"repo_type": "dataset", "revision": self.revision}
            get_hf_file_metadata(hf_hub_url(self.path, files[0].path, **where))
        wanted = BYTES_PER_TOKEN * self.tokens_needed(train_samples)
        totals = list(accumulate((file.size for file in files), initial=0))
        return next((total for total in totals if total >= wanted), totals[-1])

    def _is_on_hub(self) -> bool:
        return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", self.path)) and not Path(self.path).exists()

    def _pin(self) -> Path:
        return self.cache_dir / "hub" / self.path / f"{self.revision}.json"

    def _follow_pin(self) -> None:
        pin: Values = {}
        with suppress(UserError):  # without one, the Hub is asked
            pin = read_json(self._pin())
        if COMMIT.fullmatch(commit := str(pin.get("commit"))):
            require_format(self._pin(), pin.get("format"), PIN_FORMAT)
            print(f"{self.path} at {self.revision} was prepared as {commit}.", file=sys.stderr)
            self.revision = commit

    def _local_files(self) -> list[Path]:
        folder = Path(self.path).expanduser() / self.prefix
        location = str(folder) if self.subset or folder.is_dir() else self.path
        found = find_files("data.path", location, self.column, self.rules)
        files = [file for file in found if kind_of(file) == "parquet"]
        if not files:
            raise UserError(
                f"{location} holds no parquet files.", "For other formats, use data=local."
            )
        folders = {file.parent for file in files}
        if len(folders) > 1 and any(folder.parent.name == "sample" for folder in folders):
            raise UserError(
                f"{location} holds several of FineWeb's subsets, which contain one another.",
                "Choose one, as in data.subset=sample-10BT.",
            )
        return files

    def _hub_files(self) -> list[list[str]]:
        """Return each file's name and content id. A commit's list is kept, for use offline."""
        saved = self.cache_dir / "hub" / self.path / self.revision / f"{self.prefix}.json"
        is_commit = COMMIT.fullmatch(self.revision)
        listing: Values = {}
        with suppress(UserError):  # a list that is missing or damaged is fetched
            listing = read_json(saved) if is_commit else {}
        if listing:
            require_format(saved, listing.get("format"), LISTING_FORMAT)
            return listing["files"]
        files = self._from_hub(self._list_files, is_known_up=False)
        if is_commit:
            with suppress(OSError):  # the token cache will say why the folder cannot be used
                saved.parent.mkdir(parents=True, exist_ok=True)
                with FileLock(saved.with_suffix(".lock")):
                    write_json(saved, {"format": LISTING_FORMAT, "files": files})
        return files

    def _list_files(self) -> list[list[str]]:
        return [[file.path, file.blob_id] for file in self._parquet_files()]

    def _parquet_files(self) -> list[RepoFile]:
        entries = HfApi().list_repo_tree(
            self.path, self.prefix, recursive=True, revision=self.revision, repo_type="dataset"
        )
        files = (entry for entry in entries if isinstance(entry, RepoFile))
        return sorted((f for f in files if f.path.endswith(".parquet")), key=lambda f: f.path)

    def _fetch(self, name: str, blob: str) -> Iterator[str]:
        """A download is kept until all of it is tokenized, so a cut-off run does not repeat it."""
        folder = self.cache_dir / "downloads" / blob
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            download = partial(
                hf_hub_download,
                self.path,
                name,
                repo_type="dataset",
                revision=self.revision,
                local_dir=folder,
            )
            file = str(self._from_hub(download, is_known_up=True))
            yield from read_documents(Path(file), self.column)
            shutil.rmtree(folder)

    def _from_hub(self, request: Callable[[], T], is_known_up: bool) -> T:
        try:
            return retried(request, is_known_up)
        except Exception as error:  # the Hub client and its HTTP library raise many types
            if http_status(error) == 404:
                raise UserError(
                    f"There is no folder {self.path}, and the Hub has no {self.prefix} in a "
                    f"dataset of that name at revision {self.revision}.",
                    "Check data.path, data.subset and data.revision.",
                ) from None
            other_way = (
                "Finished shards are kept. Or give a local folder with data.path= "
                f"(there is no folder {self.path}), or use data=stdlib."
            )
            raise fetch_error(error, self.path, other_way) from None
