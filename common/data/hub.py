"""Downloads from the Hub: their sizes, a dataset's rows, and why one failed."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import (
    HfApi,
    HfFileSystem,
    RepoFile,
    get_hf_file_metadata,
    hf_hub_url,
    is_offline_mode,
)
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from common.config.values import Values
from common.data.retry import causes_of
from common.errors import UserError, first_line

# The files of a model's repository that transformers reads.
TOKENIZER_FILES = (
    "*config.json",
    "tokenizer.*",
    "*tokens*.json",
    "vocab.*",
    "merges.txt",
    "*.jinja",
)
WEIGHT_FILES = ("model*.safetensors*",)


class Download(NamedTuple):
    """Something that a job needs from the Hub.

    Args:
        size: asks the Hub for its bytes, and raises a `UserError` if there is no access to it.
        fetch: puts it into the Hub's cache, unless it is there.
        is_corpus: its files are instead fetched as they are tokenized, and then deleted.
    """

    name: str
    size: Callable[[], int]
    fetch: Callable[[], object]
    is_corpus: bool = False


def rows_download(hub_id: str, config: str | None, split: str, other_way: str) -> Download:
    """`datasets` fetches all splits of a configuration, whichever is asked for."""
    return Download(
        f"the dataset {hub_id}" + (f" ({config})" if config else ""),
        size=partial(_dataset_bytes, hub_id, config, other_way),
        fetch=partial(load_split, hub_id, config, split, other_way),
    )


def model_download(
    name: str, role: str, fetch: Callable[[], object], other_way: str, weights: bool
) -> list[Download]:
    """Return the download of a model or a tokenizer, or none if `name` is a path."""
    try:
        validate_repo_id(name)
    except HFValidationError:
        return []
    files = TOKENIZER_FILES + WEIGHT_FILES * weights
    size = partial(_model_bytes, name, role, files, other_way)
    return [] if Path(name).is_dir() else [Download(f"the {role} {name}", size, fetch)]


def load_split(hub_id: str, config: str | None, split: str, other_way: str) -> list[Values]:
    from datasets import load_dataset

    with _fetching_dataset(hub_id, other_way):
        return load_dataset(hub_id, config, split=split).to_list()


def _dataset_bytes(hub_id: str, config: str | None, other_way: str) -> int:
    from datasets import load_dataset_builder

    with _fetching_dataset(hub_id, other_way):
        HfApi().dataset_info(hub_id)  # without an answer, `datasets` would take its cached copy
        splits = load_dataset_builder(hub_id, config).config.data_files
        return sum(HfFileSystem().size(file) for files in splits.values() for file in files)


def _model_bytes(hub_id: str, role: str, patterns: tuple[str, ...], other_way: str) -> int:
    try:
        files = {
            entry.path: entry.size
            for entry in HfApi().list_repo_tree(hub_id)
            if isinstance(entry, RepoFile) and any(fnmatch(entry.path, p) for p in patterns)
        }
        # Anyone may list a gated repository, so ask for a file.
        get_hf_file_metadata(hf_hub_url(hub_id, max(files, default="config.json")))
    except Exception as error:  # the Hub client and its HTTP library raise many types
        raise fetch_error(error, hub_id, other_way, role) from None
    return sum(files.values())


@contextmanager
def _fetching_dataset(hub_id: str, other_way: str) -> Iterator[None]:
    from datasets.exceptions import DatasetNotFoundError

    try:
        yield
    except DatasetNotFoundError as error:
        # `datasets` drops the Hub's answer, and says the same of an expired token as of a typo.
        raise fetch_error(_refusal_of(hub_id) or error, hub_id, other_way) from None
    except Exception as error:  # the Hub client and its HTTP library raise many types
        raise fetch_error(error, hub_id, other_way) from None


def http_status(error: BaseException) -> int | None:
    answer = _answer(error)
    return None if answer is None else answer.response.status_code


def fetch_error(
    error: BaseException, hub_id: str, other_way: str, role: str = "dataset"
) -> UserError:
    """Explain a failed download. The libraries misreport a gated dataset or an invalid token.

    Args:
        other_way: a sentence on how to do without the Hub.
        role: `dataset`, or what a model is needed as.
    """
    cause, fix = _explain(error, f"datasets/{hub_id}" if role == "dataset" else hub_id)
    return UserError(f"The {role} {hub_id} cannot be fetched: {cause}.", f"{fix} {other_way}")


def _explain(error: BaseException, address: str) -> tuple[str, str]:
    for cause in causes_of(error):
        if getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            return first_line(cause), "Free some space in the cache, or make it writable."
    if is_offline_mode():
        return (
            "it is not cached, and offline mode is on",
            "Unset HF_HUB_OFFLINE, or first run `prepare` on a machine with a network.",
        )
    if (answer := _answer(error)) is None:
        return first_line(error), "Check the network, and run the command again."
    status = answer.response.status_code
    said = f"{status}: {answer.server_message}" if answer.server_message else str(status)
    said = " ".join(said.split()).rstrip(".")
    log_in = "run `hf auth login --force` with a valid token, or correct HF_TOKEN if it is set."
    if isinstance(answer, GatedRepoError):
        page = f"https://huggingface.co/{address}"
        return f"it is gated ({said})", f"Ask for access at {page}, and {log_in}"
    if status == 401 and "authorization" in answer.response.request.headers:
        return f"your token has expired or is not valid ({said})", f"To renew it, {log_in}"
    if status == 403:
        return f"your account or token has no access to it ({said})", f"To get access, {log_in}"
    if status in (401, 404):
        return f"it is private or does not exist ({said})", f"If it is private, {log_in}"
    return f"the Hub answered {said}", "Run the command again later."


def _refusal_of(hub_id: str) -> HfHubHTTPError | None:
    try:
        HfApi().auth_check(hub_id, repo_type="dataset")
    except Exception as error:  # the Hub client and its HTTP library raise many types
        return _answer(error)
    return None


def _answer(error: BaseException) -> HfHubHTTPError | None:
    return next((cause for cause in causes_of(error) if isinstance(cause, HfHubHTTPError)), None)
