"""The rules by which a run's files become its samples. A run keeps those that it began with."""

from dataclasses import dataclass

from common.runs import upgrade

# A run records it as `data_version`. Raise it with any change to the samples that files give.
DATA_VERSION = 3
PROMPT_FORMAT = 2


@dataclass(frozen=True)
class DataRules:
    """The defaults are those of `DATA_VERSION`. Each comment says what happens without its rule."""

    careful_listing: bool = True  # every match and link is read, and an unknown table as raw text
    one_split: bool = True  # all of a folder's splits are read
    corrects_share: bool = True  # the held-out fraction is whatever the hashes give
    shuffles_in_windows: bool = True  # FineWeb is shuffled across all that the run reads
    filters_held_out: bool = True  # only whole copies of held-out documents are kept from training
    samples_whole_text: bool = True  # a haystack and `quotes` take the start of a long text
    any_script: bool = True  # sentences, words and answers are found by the rules of English
    lazy_draws: bool = True  # `qa_document` shuffles every context for each example
    prompt_format: int = PROMPT_FORMAT  # see `common.tasks.prompts`

    @classmethod
    def of(cls, version: int) -> "DataRules":
        return cls(**upgrade.DATA_RULES.get(version, {}))


RULES = DataRules()
