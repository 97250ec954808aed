"""The `data` and `tokenizer` keys. Each source is a kind of `Data`, chosen by its short name.

A kind is known once its class exists, so this package imports them all.
"""

from common.config.data.base import Data, TokenizerKeys, task_keys
from common.config.data.corpora import Corpus, FineWeb, Local, OtherText, Stdlib
from common.config.data.mixture import Mix
from common.config.data.tasks import (
    Interference,
    Mqar,
    NiahFwe,
    Pairs,
    Qa,
    QaKeys,
    QaRows,
    QaSettings,
    Quotes,
    QuoteSettings,
    Recall,
    RulerKeys,
    RulerSettings,
    Tasks,
    Validation,
)

__all__ = [
    "Corpus",
    "Data",
    "FineWeb",
    "Interference",
    "Local",
    "Mix",
    "Mqar",
    "NiahFwe",
    "OtherText",
    "Pairs",
    "Qa",
    "QaKeys",
    "QaRows",
    "QaSettings",
    "QuoteSettings",
    "Quotes",
    "Recall",
    "RulerKeys",
    "RulerSettings",
    "Stdlib",
    "Tasks",
    "TokenizerKeys",
    "Validation",
    "task_keys",
]
