"""Any causal language model of transformers, as evaluation uses it."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig

from common.data.packed import PackedText
from common.data.tokenizer import Tokenizer
from common.device import mixed_precision
from common.errors import UserError, first_line
from common.eval.losses import losses_in_pieces, losses_of_one_pass
from common.hashing import weights_fingerprint
from common.loss import LOGITS_AT_ONCE
from common.pretrained import load_model, load_tokenizer
from common.tasks.prompts import Prompts

LONGEST_DEFAULT_CONTEXT = 8192


@dataclass
class LanguageModel:
    """Args:
    tokenizer: transformers' own, for lm_eval.
    context: the length that it was trained at, which tasks take as their default.
    limit: the most tokens that it can take at all, as with a table of positions.
    held_out: returns the corpus of its run, prepared.
    trained_on: the `data` keys of its run, which build a source.
    exact_cache: it is known to compute the same with padding, and in pieces through its cache.
    """

    model: Any
    tokenizer: Any
    prompts: Prompts
    context: int
    limit: int | None = None
    method: str = "icl"
    settings: dict[str, Any] = field(default_factory=dict)
    held_out: Callable[[], tuple[PackedText, str]] | None = None
    trained_on: dict[str, Any] = field(default_factory=dict)
    exact_cache: bool = False

    def __post_init__(self) -> None:
        self.settings["model"] = weights_fingerprint(self.model.eval())[:32]
        ends, end = self.model.generation_config.eos_token_id, self.prompts.tokenizer.end_id
        self.stop = sorted({end, *(ends if isinstance(ends, list) else [ends])} - {None})
        # `require_fit` knows better than this warning whether the window is a limit.
        logging.getLogger("transformers.generation.stopping_criteria").setLevel(logging.ERROR)
        # A model's own defaults, such as a repetition penalty, would change greedy answers.
        self.model.generation_config = GenerationConfig(eos_token_id=self.stop, pad_token_id=end)

    @classmethod
    def from_hub(cls, name: str, device: torch.device, chat: bool) -> "LanguageModel":
        """Load a Hub id or folder. Neither its own code nor a pickle is ever run."""
        dtype = "auto" if device.type == "cuda" else torch.float32
        try:
            model = load_model(AutoModelForCausalLM, name, dtype=dtype)
            tokenizer = load_tokenizer(name)
        except Exception as error:  # the loaders raise all kinds
            raise UserError(
                f"The model {name} cannot be loaded: {first_line(error)}.",
                "Check the name and the network. It needs a whole causal language model as "
                "safetensors, and its tokenizer.",
            ) from None
        config = model.config.get_text_config()
        window = getattr(config, "max_position_embeddings", None)
        extends = getattr(config, "rope_parameters", None) or getattr(model, "_is_stateful", False)
        ours = Tokenizer.of_model(name)
        prompts = Prompts(ours, chat, ours.start)
        context = min(window or LONGEST_DEFAULT_CONTEXT, LONGEST_DEFAULT_CONTEXT)
        limit = None if extends else window
        return cls(model.to(device), tokenizer, prompts, context, limit, settings={"hf": name})

    def require_fit(self, tokens: int, what: str) -> None:
        if self.limit is not None and tokens > self.limit:
            raise UserError(
                f"{what} takes {tokens:,} tokens, and the model has {self.limit:,} positions.",
                "Give shorter eval.lengths.",
            )

    @property
    def takes_batches(self) -> bool:
        """Whether a prompt gets the same answer in a padded batch as alone.

        RWKV's state takes in padding and other rows, and some rotary frequencies follow the width.
        """
        rope = str(getattr(self.model.config.get_text_config(), "rope_parameters", None))
        return self.exact_cache or (
            "position_ids" in inspect.signature(self.model.forward).parameters
            and not getattr(self.model, "_is_stateful", False)
            and not any(kind in rope for kind in ("dynamic", "longrope"))
        )

    def generate(self, prompts: list[list[int]], room: int) -> list[str]:
        """Return the greedy continuation of each prompt, in at most `room` tokens."""
        batches = [prompts] if self.takes_batches else [[prompt] for prompt in prompts]
        return [text for batch in batches for text in self._generate_batch(batch, room)]

    @torch.inference_mode()
    def _generate_batch(self, prompts: list[list[int]], room: int) -> list[str]:
        tokens, real = left_padded(prompts, self.model.device)
        with mixed_precision(self.model.device):
            output = self.model.generate(
                tokens, attention_mask=real, max_new_tokens=room, do_sample=False, use_cache=True
            )
        texts = []
        for row in output[:, tokens.shape[1] :].tolist():
            end = next((i for i, token in enumerate(row) if token in self.stop), len(row))
            texts.append(self.prompts.tokenizer.decode(row[:end]))
        return texts

    @torch.inference_mode()
    def guesses(self, inputs: Tensor) -> Tensor:
        """Return the likeliest token after each of `inputs` [B, T]."""
        with mixed_precision(self.model.device):
            return self.model(inputs.to(self.model.device)).logits.argmax(-1).cpu()

    @torch.inference_mode()
    def losses(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return the nats of each of `targets` [B, T], without holding all their logits."""
        vocabulary = self.model.get_output_embeddings().weight.shape[0]
        piece = max(256, LOGITS_AT_ONCE // (vocabulary * len(inputs)))
        inputs, targets = inputs.to(self.model.device), targets.to(self.model.device)
        compute = losses_in_pieces if self.exact_cache else losses_of_one_pass
        with mixed_precision(self.model.device):
            return compute(self.model, inputs, targets, piece)


def left_padded(prompts: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the tokens [B, T], and which of them are real."""
    width = max(map(len, prompts))
    tokens = [[0] * (width - len(row)) + row for row in prompts]
    real = [[0] * (width - len(row)) + [1] * len(row) for row in prompts]
    return torch.tensor(tokens, device=device), torch.tensor(real, device=device)
