"""What a job needs of the Hub, for `prepare` and `pilot`."""

from functools import partial

from common.data.hub import Download, model_download
from common.data.tokenizer import Tokenizer
from mone.model.backbone import NAME_IT, PAPERS_BACKBONE, load_backbone
from mone.schema.training import TrainConfig


def model_downloads(config: TrainConfig) -> list[Download]:
    name = config.backbone.name
    if config.backbone.is_tiny or (name == PAPERS_BACKBONE and not config.trains):
        return []
    if config.trains:
        return model_download(name, "backbone", partial(_fetch, name), NAME_IT, weights=True)
    fetch = partial(load_backbone, name, weights=False)  # `mone cost` needs only its shape
    return model_download(name, "configuration of", fetch, NAME_IT, weights=False)


def _fetch(name: str) -> None:
    load_backbone(name)
    Tokenizer.of_model(name)
