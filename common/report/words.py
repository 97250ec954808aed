"""The words that tables and plots show for config keys, metrics and tasks.

CSV files keep the raw names. A name that is not listed here is shown as it is.
"""

import re

BLOCKS = "schedule.blocks"
# Config keys, and the labels of an exhibit's points.
LABELS = {
    BLOCKS: "Blocks",
    "schedule.horizon": "Horizon (tokens)",
    "optimizer.lr": "Learning rate",
    "optimizer.eps": "Adam epsilon",
    "optimizer.warmup": "Warmup fraction",
    "optimizer.schedule": "Learning-rate schedule",
    "optimizer.final_lr_share": "Final learning-rate fraction",
    "data.context": "Training context (tokens)",
    "data.path": "Corpus",
    "trainer.max_steps": "Training steps",
    "trainer.gradient_clip_val": "Gradient clipping norm",
    "model.num_hidden_layers": "Layers",
    "model.num_heads": "Heads",
    "model.head_dim": "Head dimension",
    "memory.segment": "Segment length (tokens)",
    "segment": "Segment length (tokens)",
    "length": "Context length (tokens)",
    "position": "Position (tokens)",
    "depth": "Needle depth",
    "step": "Training step",
    "facts": "Number of facts",
    "questions": "Number of questions",
    "n": "Examples",
    "cut": "Truncated",
    "skipped": "Skipped rows",
    "at": "Context",
}
METRICS = {
    "train/loss": "Training loss",
    "val/loss": "Validation loss",
    "nats": "Loss (nats per token)",
    "perplexity": "Perplexity",
    "word_perplexity": "Word perplexity",
    "byte_perplexity": "Byte perplexity",
    "bits_per_byte": "Bits per byte",
    "acc": "Accuracy",
    "accuracy": "Accuracy",
    "acc_norm": "Normalized accuracy",
    "exact_match": "Exact match",
    "f1": "F1",
    "match": "Match score",
    "strict": "Strict match score",
    "contains": "Answer recall",
    "seconds": "Time (s)",
    "s": "Time (s)",
    "tflops": "Compute (TFLOPs)",
    "peak_gb": "Peak memory (GB)",
}
TASKS = {
    **{f"niah_single_{number}": f"S-NIAH-{number}" for number in (1, 2, 3)},
    "niah_multikey_1": "MK-NIAH-1",
    "s_niah": "S-NIAH",
    "mk_niah": "MK-NIAH",
    "fwe": "FWE",
    "wikitext": "WikiText",
    "wikitext_ppl": "WikiText perplexity",
    "lambada": "LAMBADA",
    "lambada_openai": "LAMBADA",
    "lambada_ppl": "LAMBADA perplexity",
    "piqa": "PIQA",
    "hellaswag": "HellaSwag",
    "winogrande": "WinoGrande",
    "arc_easy": "ARC-e",
    "arc_challenge": "ARC-c",
    "social_iqa": "SIQA",
    "boolq": "BoolQ",
}
METHODS = {"lm": "Language model", "icl": "In context", "rag": "RAG", "lora": "LoRA"}
CONTROLS = ("unwritten", "swapped", "echo")  # the methods that should score no better than chance
# A key below these sections is clear without the section's name.
PLAIN_SECTIONS = ("optimizer", "trainer", "model", "data")
LOWER_IS_BETTER = re.compile(r"loss|perplexity|ppl|^bits|seconds|flops|_[mg]b\b|^stale$")
HIGHER_IS_BETTER = re.compile(r"(^|_)(acc|accuracy|match|em|f1|strict|contains|mcc)($|[_,])")


def label_words(label: str) -> str:
    """Return the heading for a config key or a label: `optimizer.weight_decay` is Weight decay."""
    if label in LABELS:
        return LABELS[label]
    parts = label.split(".")
    if len(parts) > 1 and parts[-1] in ("name", "_target_"):
        parts = parts[:-1]
    elif len(parts) > 1 and parts[0] in PLAIN_SECTIONS:
        parts = parts[1:]
    return capitalized(" ".join(parts).replace("_", " "))


def value_words(value: object) -> str:
    """Return a label's value as text, with a metric or a task under its usual name."""
    return (METRICS | TASKS).get(value, value) if isinstance(value, str) else value_text(value)


def value_text(value: object) -> str:
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.10g}"
    return str(value)


def setting_text(key: str | None, value: object) -> str:
    return "1 (baseline)" if (key, value) == (BLOCKS, 1) else value_text(value)


def setting(key: str, value: object) -> str:
    """Return `learning rate = 0.01`, or the value alone if it is a name."""
    if isinstance(value, str) and ("." not in key or key.endswith(".name")):
        return value
    return f"{in_sentence(label_words(key))} = {setting_text(key, value)}"


def direction(metric: str) -> int:
    """Return 1 if higher is better, -1 if lower is, and 0 if that is not known."""
    return -1 if LOWER_IS_BETTER.search(metric) else 1 if HIGHER_IS_BETTER.search(metric) else 0


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def in_sentence(heading: str) -> str:
    """Return a heading without its unit and, unless it is a name such as F1, in lower case."""
    text = heading.partition(" (")[0]
    return text[:1].lower() + text[1:] if text[1:2].islower() and text[:4] != "Adam" else text
