"""The tokenizer and initialization of `backbone=tiny`, with which MoNe runs with no download.

MoNe builds on a pretrained model's in-context recall. A small model needs far more than minutes to
learn that from random weights, so this one is initialized as an induction circuit, unless
`backbone.circuit` is false.
"""

from typing import Any

import tokenizers
import torch
from torch import Tensor, nn
from transformers import Qwen2Config, Qwen2ForCausalLM

from common.config.data import RulerSettings
from common.data.tokenizer import Parts, Tokenizer
from common.tasks.frequent_words import NOISE_WORD
from common.tasks.wording import WORDINGS
from common.tasks.words import MOST_CODED_WORDS, coded_words, filler_words, key_words
from mone.schema.model import TinyBackbone

WINDOW = 8192
ROPE_BASE = 1e6


def tiny_tokenizer(ruler: RulerSettings) -> Tokenizer:
    """One token for each word and value of the tasks, and bytes for any other text."""
    low, high = ruler.values
    values = map(str, range(low, high + 1)) if high - low < 4096 else ()
    sentences = " ".join(WORDINGS[ruler.wording]).split()
    words = [NOISE_WORD, *filter(str.isalpha, sentences), *filler_words(), *values]
    words += [*coded_words(ruler.fwe_pool or 0), *key_words()[: ruler.keys or 0]]
    plain = Tokenizer("bytes")
    vocabulary = plain.backend.get_vocab()
    for word in words:
        vocabulary.setdefault(f"Ġ{word}", len(vocabulary))  # Ġ is the byte-level space
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], ignore_merges=True))
    # Each word gets one space before it, so it is the same token wherever it stands.
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split("\n", "isolated"),
            tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True),
        ]
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([plain.end_token])
    return Tokenizer("tiny", Parts(backend, plain.end_token))


def tiny_model(settings: TinyBackbone, tokenizer: Tokenizer) -> Qwen2ForCausalLM:
    hidden, heads = settings.hidden_size, settings.num_heads
    config = Qwen2Config(
        vocab_size=tokenizer.vocab_size,
        hidden_size=hidden,
        intermediate_size=2 * hidden,
        num_hidden_layers=settings.num_hidden_layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        max_position_embeddings=WINDOW,
        initializer_range=0.05,
        rope_parameters={"rope_type": "default", "rope_theta": ROPE_BASE},
        tie_word_embeddings=True,
        eos_token_id=tokenizer.end_id,
    )
    model = Qwen2ForCausalLM(config)
    if settings.circuit:
        _start_embeddings(model.model.embed_tokens.weight, tokenizer)
        _start_as_induction_circuit(model.model)
    return model


@torch.no_grad()
def _start_embeddings(weight: Tensor, tokenizer: Tokenizer) -> None:
    """Give words of one kind a shared direction, as a real model's numbers have."""
    nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
    ids = {
        token.removeprefix("Ġ"): i for token, i in tokenizer.backend.get_vocab().items() if i > 255
    }
    coded = coded_words(MOST_CODED_WORDS)
    kinds = (coded, filler_words(), key_words(), [word for word in ids if word.isdecimal()])
    basis = nn.init.orthogonal_(torch.empty(len(kinds) + len(coded), weight.shape[1]))
    directions, distinct = basis.split([len(kinds), len(coded)])
    weight -= weight @ directions.T @ directions
    for word, vector in zip(coded, distinct, strict=True):
        if word in ids:
            weight[ids[word]] = vector
    for direction, words in zip(directions, kinds, strict=True):
        weight[[ids[word] for word in words if word in ids]] += 0.5 * direction


@torch.no_grad()
def _start_as_induction_circuit(decoder: Any) -> None:
    """Have the first layer show each token's predecessor, and the last copy what followed it."""
    first, last = decoder.layers[0].self_attn, decoder.layers[-1].self_attn
    hidden, half = decoder.config.hidden_size, first.head_dim // 2

    # Constant queries and keys on the fastest rotary pairs, one step out of phase.
    frequency = ROPE_BASE ** -(torch.arange(half) / half)
    length = 3 * first.head_dim**0.25 * (frequency > 0.04)
    first.q_proj.bias.view(-1, 2, half)[:, 0] = length
    first.k_proj.bias.view(-1, 2, half)[:] = length * torch.stack(
        [frequency.cos(), frequency.sin()]
    )
    first.q_proj.weight.mul_(0.1)
    first.k_proj.weight.mul_(0.1)
    rotation = nn.init.orthogonal_(torch.empty(hidden, hidden))
    nn.init.eye_(first.v_proj.weight)
    first.o_proj.weight.copy_(rotation * hidden**-0.5)

    nn.init.eye_(last.q_proj.weight).mul_(1.5)
    last.k_proj.weight.copy_(1.5 * rotation.T)
    nn.init.eye_(last.v_proj.weight)
    nn.init.eye_(last.o_proj.weight).mul_(0.3)
    for layer in decoder.layers:
        layer.mlp.down_proj.weight.mul_(0.1)
