"""Tokenizers of each family, and pretrained models' folders, made on the spot."""

import json

import tokenizers
import torch
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from common.tasks.wording import NOISE, WORDINGS
from tests.helpers import documents

TEXTS = [*WORDINGS["ruler"], NOISE, *documents(4, words=10), "user\nassistant\n[INST] 1 [/INST]"]
SPECIALS = ["<unk>", "<s>", "</s>", "<|im_start|>"]
TEMPLATES = {
    "byte_level": "{{ bos_token }}<|im_start|>user\n{{ messages[0].content }}{{ eos_token }}\n"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}\n",
    "sentencepiece": "{{ bos_token }}[INST] {{ messages[0].content | trim }} [/INST]",
}
# The second kind of SentencePiece adds its space even to a text that begins with one.
FAMILIES = ("byte_level", "sentencepiece", "sentencepiece_legacy")


def small_tokenizer(family, start):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    options = {"special_tokens": SPECIALS, "show_progress": False}
    if family == "byte_level":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        options |= {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "vocab_size": 400}
        backend.train_from_iterator(TEXTS, tokenizers.trainers.BpeTrainer(**options))
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        lines = [line for text in TEXTS for line in text.split("\n")]
        backend.train_from_iterator(
            lines, tokenizers.trainers.BpeTrainer(vocab_size=150, **options)
        )
        backend = _with_byte_fallback(backend, legacy=family.endswith("legacy"))
    if start:
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=["<|im_start|>"],
        chat_template=TEMPLATES[family.removesuffix("_legacy")],
    )


def declining_tokenizer():
    """Slots need one token to decline with."""
    tokenizer = small_tokenizer("byte_level", start=False)
    tokenizer.add_tokens([" unknown"])
    return tokenizer


def _with_byte_fallback(trained, legacy):
    model = json.loads(trained.to_str())["model"]
    pieces = [*model["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    merges = [tuple(merge) for merge in model["merges"]]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    backend.add_special_tokens(SPECIALS)
    if legacy:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return backend


def save_model(folder, tokenizer, kind="llama", **settings):
    """Save a random causal language model with `tokenizer`, and return it."""
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
    shape |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **shape | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def save_encoder(folder, pooling="mean", prompts=None):
    """Save a random BERT, with the files in which sentence-transformers declares its use."""
    tokenizer = small_tokenizer("byte_level", True)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.BertConfig(
        vocab_size=len(tokenizer), num_attention_heads=2, initializer_range=0.3, **shape
    )
    torch.manual_seed(0)
    transformers.BertModel(config, add_pooling_layer=False).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (path, kind) in enumerate([("", "Transformer"), ("1_Pooling", "Pooling")])
    ]
    (folder / "1_Pooling").mkdir()
    for name, value in {
        "modules.json": modules,
        "1_Pooling/config.json": {"embedding_dimension": 16, "pooling_mode": pooling},
        "config_sentence_transformers.json": {"prompts": prompts or {}},
    }.items():
        (folder / name).write_text(json.dumps(value))
    return folder


# The head widths are those of the released models. All else is as small as can be.
_QWEN = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 16}
_QWEN |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_EXPERTS |= {"shared_expert_intermediate_size": 8}
_OLMO = {"linear_key_head_dim": 96, "linear_value_head_dim": 192}
_OLMO |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
HYBRIDS = {
    "qwen3_next": _QWEN | _EXPERTS,
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe_text": _QWEN | _EXPERTS,
    "olmo_hybrid": _OLMO,
}


def hybrid(kind, vocab_size=256, **settings):
    """Return a random model with gated-delta layers around an attention layer."""
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3}
    shape |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
    shape |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    settings = shape | HYBRIDS[kind] | {"vocab_size": vocab_size} | settings
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(("A_log", "dt_bias")):  # at the usual start, a memory forgets at once
            parameter.data.uniform_(-3, -1)
    return model


def with_vision_tower(text):
    """Return a Qwen3.5 as it is released, around the causal language model `text`."""
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    vision |= {"out_hidden_size": 16, "patch_size": 2, "num_position_embeddings": 4}
    kind = text.config.model_type.removesuffix("_text")
    config = transformers.AutoConfig.for_model(
        kind, text_config=text.config.to_dict(), vision_config=vision
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config).eval()
    whole.lm_head = text.lm_head
    whole.model.language_model.load_state_dict(text.model.state_dict())
    return whole


def save_hybrid(folder, kind="qwen3_5_text", **settings):
    """Save `hybrid` with a tokenizer. As in the released models, some embeddings are spare."""
    tokenizer = small_tokenizer("byte_level", start=False)
    hybrid(kind, len(tokenizer) + 7, **settings).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
