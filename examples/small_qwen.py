"""Write a small Qwen3.5 with random weights and a byte tokenizer, to try `hf=` with no download.

Its gated-delta heads are 128 wide, as in the released models.
"""

import sys
from pathlib import Path

import torch
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

from common.data.tokenizer import Tokenizer


def write(folder: Path) -> None:
    tokenizer = Tokenizer("bytes")
    config = Qwen3_5TextConfig(
        vocab_size=tokenizer.vocab_size,
        eos_token_id=tokenizer.end_id,
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=3,
        layer_types=["linear_attention", "linear_attention", "full_attention"],
        linear_num_key_heads=1,
        linear_num_value_heads=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=64,
    )
    torch.manual_seed(0)
    model = Qwen3_5ForCausalLM(config)
    # transformers starts these heads with a memory of one token. This gives them about 50.
    for name, parameter in model.named_parameters():
        if name.endswith(("A_log", "dt_bias")):
            torch.nn.init.constant_(parameter, -2.0)
    model.save_pretrained(folder)
    tokenizer.save(folder)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
