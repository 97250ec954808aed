"""What a training needs of the Hub and of its device, for `prepare` and `pilot`."""

from functools import partial

import torch

from common.data.hub import Download, model_download
from common.data.tokenizer import BYTES, Tokenizer
from common.data.vocabulary import BPE
from common.errors import UserError
from common.train.sizing import shape_of
from proteus.footprint import sample_block
from proteus.ops.kernels import self_checks
from proteus.pretrained.loading import hybrid_config, load_hybrid
from proteus.schema.training import TrainConfig
from proteus.train import Hooks, sized_tokenizer


def model_downloads(config: TrainConfig) -> list[Download]:
    if config.hf:
        fetch = partial(_fetch_hybrid, config.hf)
        return model_download(config.hf, "model", fetch, "Or give a folder as hf=.", weights=True)
    if (name := config.tokenizer.name) in (BYTES, BPE):
        return []
    other_way = "Or give another Hub id or a folder with tokenizer.name=."
    return model_download(name, "tokenizer", partial(Tokenizer, name), other_way, weights=False)


def _fetch_hybrid(name: str) -> None:
    load_hybrid(name, hybrid_config(name))
    Tokenizer.of_model(name)


def check_kernels(config: TrainConfig, device: torch.device) -> list[str]:
    """Refuse a fused kernel that fails its self-check. A training would only warn, and be slow."""
    if config.hf:  # it runs transformers' kernels
        return []
    shape = shape_of(Hooks(config), sized_tokenizer(config)).eval()

    @torch.no_grad()
    def run_each_kind_of_block() -> None:
        for index in range(len(shape.config.mixers)):
            sample_block(shape, device, index)(2)

    with torch.random.fork_rng([]):
        faults = self_checks(run_each_kind_of_block)
    for kernel, fault in faults.items():
        if fault:
            raise UserError(
                f"{kernel} cannot be used: {fault}.",
                "Fix that, or set kernel=torch to train without it, which is slower.",
            )
    return list(faults)
