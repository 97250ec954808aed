"""`backbone=tiny`: a small Qwen2 that is built and pretrained locally."""

from mone.tiny.architecture import ROPE_BASE, WINDOW, tiny_model, tiny_tokenizer

__all__ = ["ROPE_BASE", "WINDOW", "tiny_model", "tiny_tokenizer"]
