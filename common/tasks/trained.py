"""Scoring a run on the rows or sentences that its training held out."""

from dataclasses import replace

from common.config.data import Data
from common.data.shards import DATA_VERSION
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.runs.folder import RunFolder
from common.tasks.qa import Qa
from common.tasks.quotes import Quotes
from common.tasks.source import build_source
from common.tasks.task import Request

OTHER_DATA = "Give the data to score with data.path=."


def with_data_read(
    evaluation: object, request: Request, run: RunFolder | None, tokenizer: Tokenizer
) -> Request:
    """Return `request` with its files read, which needs no model.

    Data that a run held out is read as the run read it, and refused if it has changed since.
    """
    if not (isinstance(evaluation, type) and issubclass(evaluation, Qa | Quotes)):
        return request
    is_given, is_share = (request.data.get(f"validation_{key}") for key in ("path", "share"))
    if run and run.record() and (is_given or is_share):
        _require_same_data(run, tokenizer)
        request = replace(request, data_version=run.data_version(DATA_VERSION))
    elif is_share and not is_given:
        raise UserError("An export does not record which data its training held out.", OTHER_DATA)
    evaluation.read(request)
    return request


def _require_same_data(run: RunFolder, tokenizer: Tokenizer) -> None:
    config = run.training()
    keys = config.data.source_keys()
    # Building a user's own source would import what the run's file names.
    parts = [keys, *(keys.get("sources") or {}).values()]
    if any(Data.kind_named(part.get("_target_")) is Data for part in parts):
        raise UserError(f"{run.path} was trained on a source of your own.", OTHER_DATA)
    try:
        source = build_source(keys)
        source.use_version(run.data_version(DATA_VERSION))
        fingerprint = source.prepare(tokenizer, config.samples)
    except UserError as error:
        cause = str(error).splitlines()[0]
        raise UserError(
            f"The data of {run.path} cannot be read again: {cause}", OTHER_DATA
        ) from None
    if fingerprint != run.record().get("data_fingerprint"):
        raise UserError(f"The data has changed since {run.path} was trained.", OTHER_DATA)
