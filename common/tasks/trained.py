"""Scoring a run on the data that its training held out."""

from dataclasses import replace

from common.base.plugins import require_trusted
from common.config.data import Data, Mix
from common.data.rules import DATA_VERSION, DataRules
from common.data.source import Source
from common.data.tokenizer import Tokenizer
from common.errors import UserError, first_line
from common.runs.folder import RunFolder
from common.tasks.building import build_source
from common.tasks.qa import Qa
from common.tasks.quotes import Quotes
from common.tasks.task import Request

OTHER_DATA = "Give the data to score with data.path=."


def with_data_read(
    evaluation: object, request: Request, run: RunFolder | None, tokenizer: Tokenizer | None
) -> Request:
    """Return `request` with its files read, which needs no model.

    Data that a run held out is read as the run read it, and refused if it has changed since.
    """
    if not (isinstance(evaluation, type) and issubclass(evaluation, Qa | Quotes)):
        return request
    is_given, is_share = (request.data.get(f"validation_{key}") for key in ("path", "share"))
    if run and tokenizer and run.record() and (is_given or is_share):
        source_of_run(run, tokenizer)
        request = replace(request, rules=DataRules.of(run.data_version(DATA_VERSION)))
    elif is_share and not is_given:
        raise UserError("An export does not record which data its training held out.", OTHER_DATA)
    evaluation.read(request)
    return request


def source_of_run(run: RunFolder, tokenizer: Tokenizer) -> tuple[Source, str]:
    """Prepare a run's data as its training did. Return it with its fingerprint, if that agrees."""
    config = run.training()
    _require_trusted(config.data)
    try:
        version = run.data_version(DATA_VERSION)
        source = build_source(config.data, version)
        fingerprint = source.prepare(tokenizer.for_data_version(version), config.samples)
    except UserError as error:
        cause = f"The data of {run.path} cannot be read again: {first_line(error)}."
        raise UserError(cause, OTHER_DATA) from None
    if fingerprint != run.record().get("data_fingerprint"):
        raise UserError(f"The data has changed since {run.path} was trained.", OTHER_DATA)
    return source, fingerprint


def _require_trusted(data: Data) -> None:
    """Building a user's own source imports what the run's file names."""
    require_trusted("data", data.target)
    if isinstance(data, Mix):
        for keys in (data.sources or {}).values():
            _require_trusted(data.part(keys))
