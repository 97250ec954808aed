"""Loading a dataset from the Hub, and explaining why a download failed."""

import errno

from huggingface_hub import HfApi, is_offline_mode
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

from common.config.values import Values
from common.data.retry import causes_of
from common.errors import UserError, first_line


def load_split(hub_id: str, config: str | None, split: str, other_way: str) -> list[Values]:
    from datasets import load_dataset
    from datasets.exceptions import DatasetNotFoundError

    try:
        return load_dataset(hub_id, config, split=split).to_list()
    except DatasetNotFoundError as error:
        # `datasets` drops the Hub's answer, and says the same of an expired token as of a typo.
        raise fetch_error(_refusal_of(hub_id) or error, hub_id, other_way) from None
    except Exception as error:  # the Hub client and its HTTP library raise many types
        raise fetch_error(error, hub_id, other_way) from None


def http_status(error: BaseException) -> int | None:
    answer = _answer(error)
    return None if answer is None else answer.response.status_code


def fetch_error(error: BaseException, hub_id: str, other_way: str) -> UserError:
    """Explain a failed download. The libraries misreport a gated dataset or an invalid token.

    Args:
        other_way: a sentence on how to do without the Hub.
    """
    cause, fix = _explain(error, hub_id)
    return UserError(f"The dataset {hub_id} cannot be fetched: {cause}.", f"{fix} {other_way}")


def _explain(error: BaseException, hub_id: str) -> tuple[str, str]:
    for cause in causes_of(error):
        if getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            return first_line(cause), "Free some space in the cache, or make it writable."
    if is_offline_mode():
        return "it is not cached, and offline mode is on", "Unset HF_HUB_OFFLINE."
    if (answer := _answer(error)) is None:
        return first_line(error), "Check the network, and run the command again."
    status = answer.response.status_code
    said = f"{status}: {answer.server_message}" if answer.server_message else str(status)
    said = " ".join(said.split()).rstrip(".")
    log_in = "run `hf auth login --force` with a valid token, or correct HF_TOKEN if it is set."
    if isinstance(answer, GatedRepoError):
        page = f"https://huggingface.co/datasets/{hub_id}"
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
