"""Any causal language model of transformers, as evaluation uses it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from common.base.device import mixed_precision
from common.base.hashing import weights_fingerprint
from common.base.loss import LOGITS_AT_ONCE
from common.base.pretrained import load_model, load_tokenizer, loading
from common.base.products import fast_products
from common.base.rotary import depends_on_length
from common.data.source import Source
from common.data.tokenizer import Tokenizer
from common.eval.decoding import Decoder
from common.eval.losses import losses_by_document, losses_in_pieces, losses_of_one_pass
from common.runs.results import Row
from common.tasks.prompts import Prompts

LONGEST_DEFAULT_CONTEXT = 8192


@dataclass
class LanguageModel:
    """A causal language model with its tokenizer and prompts.

    Args:
        tokenizer: the transformers tokenizer, for lm_eval.
        context: the training length, which tasks use as their default.
        limit: the model's hard limit in tokens, as with learned position embeddings.
        held_out: returns the prepared corpus or mixture of its run, and its fingerprint.
        trained_on: the `data` keys of its run.
        exact_cache: padding, and chunked processing through its cache, do not change its output.
    """

    model: Any
    tokenizer: PreTrainedTokenizerFast
    prompts: Prompts
    context: int
    limit: int | None = None
    method: str = "icl"
    settings: Row = field(default_factory=dict)
    held_out: Callable[[], tuple[Source, str]] | None = None
    trained_on: Row = field(default_factory=dict)
    exact_cache: bool = False

    def __post_init__(self) -> None:
        self.settings["model"] = weights_fingerprint(self.model.eval())[:32]
        ends, end = self.model.generation_config.eos_token_id, self.prompts.tokenizer.end_id
        self.stop = sorted({end, *(ends if isinstance(ends, list) else [ends])} - {None})
        # A model's own defaults, such as a repetition penalty, would change greedy answers.
        self.model.generation_config = GenerationConfig(eos_token_id=self.stop, pad_token_id=end)

    @classmethod
    def from_hub(cls, name: str, device: torch.device, chat: bool) -> "LanguageModel":
        """Load a Hub id or folder. Neither its own code nor a pickle is ever run."""
        dtype = "auto" if device.type == "cuda" else torch.float32
        needs = "It needs a complete causal language model as safetensors, and its tokenizer."
        with loading("model", name, "Give its folder or Hub id as hf=.", needs):
            model = load_model(AutoModelForCausalLM, name, dtype=dtype)
            tokenizer = load_tokenizer(name)
        config = model.config.get_text_config()
        window = getattr(config, "max_position_embeddings", None)
        extends = getattr(config, "rope_parameters", None) or getattr(model, "_is_stateful", False)
        ours = Tokenizer.of_model(name)
        prompts = Prompts(ours, chat, ours.start)
        context = min(window or LONGEST_DEFAULT_CONTEXT, LONGEST_DEFAULT_CONTEXT)
        limit = None if extends else window
        return cls(
            model.to(device), tokenizer, prompts, context, limit=limit, settings={"hf": name}
        )

    @property
    def decoder(self) -> Decoder:
        return Decoder(self.model, self.prompts, self.stop, self.limit, self.takes_batches)

    def describe(self, prompts: Prompts) -> Row:
        """Return what its answers depend on."""
        return self.settings | ({} if prompts.frame is None else {"chat": True})

    def require_fit(self, tokens: int, what: str) -> None:
        self.decoder.require_fit(tokens, what)

    @property
    def takes_batches(self) -> bool:
        """Whether a prompt gets the same answer in a padded batch as alone.

        RWKV's state absorbs padding and other rows, and some rotary frequencies depend on the
        padded length.
        """
        return self.exact_cache or (
            "position_ids" in inspect.signature(self.model.forward).parameters
            and not getattr(self.model, "_is_stateful", False)
            and not depends_on_length(self.model.config)
        )

    @torch.inference_mode()
    def guesses(self, inputs: Tensor) -> Tensor:
        """Return the likeliest token after each of `inputs` [B, T]."""
        with mixed_precision(self.model.device):
            return self.model(inputs.to(self.model.device)).logits.argmax(-1).cpu()

    @torch.inference_mode()
    def losses(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return the nats of each of `targets` [B, T], without holding all their logits."""
        if getattr(self.model.config, "reset_documents", False):
            return losses_by_document(self._losses, inputs, targets, self.prompts.tokenizer.end_id)
        return self._losses(inputs, targets)

    def _losses(self, inputs: Tensor, targets: Tensor) -> Tensor:
        vocabulary, width = self.model.get_output_embeddings().weight.shape
        # Whole chunks, since a recurrent model's kernel takes no part of one.
        piece = 256 * max(1, LOGITS_AT_ONCE // (vocabulary * len(inputs) * 256))
        inputs, targets = inputs.to(self.model.device), targets.to(self.model.device)
        compute = losses_in_pieces if self.exact_cache else losses_of_one_pass
        fast = fast_products(inputs.device, len(inputs) * min(piece, inputs.shape[1]), width)
        with mixed_precision(inputs.device), fast:
            return compute(self.model, inputs, targets, piece)
