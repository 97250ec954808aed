"""Any causal language model of transformers, as evaluation uses it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from common.data.packed import PackedText
from common.data.tokenizer import Tokenizer
from common.device import mixed_precision
from common.errors import UserError, first_line
from common.hashing import weights_fingerprint
from common.loss import LOGITS_AT_ONCE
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
        where = str(Path(name).expanduser()) if name.startswith("~") else name
        try:
            tokenizer = AutoTokenizer.from_pretrained(where, trust_remote_code=False)
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                where,
                dtype="auto" if device.type == "cuda" else torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        except Exception as error:  # the loaders raise all kinds
            raise UserError(
                f"The model {name} cannot be loaded: {first_line(error)}.",
                "Check the name and the network. It needs weights as safetensors.",
            ) from None
        model, report = loaded
        if report["missing_keys"]:
            raise UserError(
                f"The weights of {name} lack {min(report['missing_keys'])}.",
                "Give a whole causal language model.",
            )
        config = model.config.get_text_config()
        window = getattr(config, "max_position_embeddings", None)
        extends = getattr(config, "rope_parameters", None) or getattr(model, "_is_stateful", False)
        start = [
            token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id
        ]
        prompts = Prompts(Tokenizer(where), chat, start)
        context = min(window or LONGEST_DEFAULT_CONTEXT, LONGEST_DEFAULT_CONTEXT)
        limit = None if extends else window
        return cls(model.to(device), tokenizer, prompts, context, limit, settings={"hf": name})

    def require_fit(self, tokens: int, what: str) -> None:
        if self.limit is not None and tokens > self.limit:
            raise UserError(
                f"{what} takes {tokens:,} tokens, and the model has {self.limit:,} positions.",
                "Give shorter eval.lengths.",
            )

    @torch.inference_mode()
    def generate(self, prompts: list[list[int]], room: int) -> list[str]:
        """Return the greedy continuation of each prompt, in at most `room` tokens."""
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
        cache: dict[str, Any] = {}
        parts = []
        for tokens, wanted in zip(inputs.split(piece, 1), targets.split(piece, 1), strict=True):
            with mixed_precision(self.model.device):
                output = self.model(tokens, use_cache=True, **cache)
            cache = {key: value for key, value in output.items() if key.startswith("cache")}
            if not cache and tokens.shape[1] < inputs.shape[1]:
                return _nats(self.model(inputs).logits, targets)
            parts.append(_nats(output.logits, wanted))
        return torch.cat(parts, 1)


def left_padded(prompts: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the tokens [B, T], and which of them are real."""
    width = max(map(len, prompts))
    tokens = [[0] * (width - len(row)) + row for row in prompts]
    real = [[0] * (width - len(row)) + [1] * len(row) for row in prompts]
    return torch.tensor(tokens, device=device), torch.tensor(real, device=device)


def _nats(logits: Tensor, targets: Tensor) -> Tensor:
    losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    return losses.view_as(targets).cpu().double()
