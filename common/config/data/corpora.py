"""The keys of the sources that pack documents."""

from typing import Annotated, ClassVar

from common.config.data.base import VALIDATION_SHARE, Data, Share
from common.config.fields import (
    FREE,
    Flag,
    Location,
    Name,
)
from common.config.section import Section


class Corpus(Data):
    is_text: ClassVar[bool | None] = True

    column: Location = "text"
    """The column or field that holds the text."""
    validation_path: Location | None = None
    """A file, folder or glob to [validate](data.md#validation) on. Null holds out
    `data.validation_share` of the corpus."""
    validation_share: Share = VALIDATION_SHARE
    """The fraction of the documents held out for validation."""
    reset_documents: Flag = False
    """Start each [document](data.md#resetting-at-documents) of a sequence with an empty memory,
    attention and convolution, and at the schedule's first position."""
    cache_dir: Annotated[Location | None, FREE] = None
    """The folder of the [token cache](data.md#the-token-cache). Null uses `$PROTEUS_MONE_CACHE`, or
    else `proteus-mone` in `$XDG_CACHE_HOME` or `~/.cache`."""


class Stdlib(Corpus, when="stdlib"):
    titles = ("Stdlib",)


class Local(Corpus, when="local"):
    titles = ("Local",)

    path: Location | None = None
    """[Your files](data.md#your-own-files): a file, folder or glob."""


class FineWeb(Corpus, when="fineweb"):
    titles = ("FineWeb", "A corpus in FineWeb's layout")

    path: Location = "HuggingFaceFW/fineweb"
    """[FineWeb's](data.md#fineweb) Hub id, or a folder with its layout."""
    subset: Name | None = None
    """The subset, such as `sample-10BT`, `sample-350BT` or a dump's name. Null uses
    `sample-100BT`, or all the files of a folder that lacks it."""
    revision: Name | None = "9bb295ddab0e05d785b879661af7260fed5140fc"
    """The dataset's commit or branch on the Hub. The default is v1.4.0."""

    def card_name(self) -> str:
        return self.titles[self.path != FineWeb.model_fields["path"].default]


class OtherText(Section):
    path: Location | None = None
    """The text to score with `perplexity` and `position`, or the data of `qa` and `quotes`. Null
    uses the run's held-out text."""
    column: Location | None = None
    """The column or field of `data.path` that holds the text. Null uses `text`."""
