"""Checkpoints in flash-linear-attention's layout, and the logits that its own models give.

The weights are drawn again from their names, so the fixture holds only configs, shapes and logits.
To compute it, install `flash-linear-attention` (0.6.2 made the stored one), and run:

    TRITON_INTERPRET=1 python -m tests.proteus.pretrained.fla_reference
"""

import json
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

FIXTURE = Path(__file__).parents[2] / "fixtures/fla.json"
IDS = torch.from_numpy(np.random.RandomState(0).randint(16, size=(1, 12)))
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_heads": 2, "vocab_size": 16}
NARROW = {"head_dim": 16, "intermediate_size": 24}
# The first three have flash-linear-attention's default head widths: 256, 128 and 256.
CASES = {
    "gated_deltanet": ("gated_deltanet", {"num_heads": 1, "num_hidden_layers": 1}),
    "deltanet": ("delta_net", {"hidden_size": 128, "num_heads": 1, "num_hidden_layers": 1}),
    "comba": ("comba", {"num_heads": 1, "num_hidden_layers": 1}),
    "gated_deltanet_options": (
        "gated_deltanet",
        NARROW | {"allow_neg_eigval": True, "output_gate_activation": "sigmoid", "expand_v": 1},
    ),
    "deltanet_options": (
        "delta_net",
        {"use_gate": True, "allow_neg_eigval": True, "expand_k": 2, "conv_size": 2},
    ),
    "comba_options": (
        "comba",
        NARROW | {"use_output_gate": False, "tie_word_embeddings": True, "norm_eps": 1e-3},
    ),
}


def drawn(shapes):
    """Return random weights by name. NumPy's `RandomState` never changes its numbers."""
    weights = {}
    for name, shape in shapes.items():
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        if name.endswith(("A_log", "dt_bias")):
            noise = 0.5 * noise - 1
        weights[name] = torch.from_numpy(noise / np.prod(shape[1:]) ** 0.5).float()
    return weights


def save_checkpoint(folder, tokenizer, case="gated_deltanet_options", spare_rows=0):
    """Save a checkpoint of `case` with an embedding for each of the tokenizer's tokens."""
    stored, rows = json.loads(FIXTURE.read_text())[case], len(tokenizer) + spare_rows
    shapes = {
        name: [rows, *shape[1:]] if name.endswith(("embeddings.weight", "head.weight")) else shape
        for name, shape in stored["shapes"].items()
    }
    tokenizer.save_pretrained(folder)
    config = stored["config"] | {"vocab_size": rows, "max_position_embeddings": 48}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(drawn(shapes), folder / "model.safetensors")
    return folder


def compute(kind, settings):
    import fla.models  # noqa: F401, which registers them
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(kind, **SMALL | settings)
    model = AutoModelForCausalLM.from_config(config).eval()
    shapes = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
    model.load_state_dict(drawn(shapes), strict=False)  # a tied head has no name of its own
    with torch.no_grad():
        logits = model(IDS, use_cache=False).logits[0].double().round(decimals=6)
    saved = json.loads(config.to_json_string())
    return {"config": saved, "shapes": shapes, "logits": logits.tolist()}


if __name__ == "__main__":
    from triton.runtime.autotuner import Autotuner

    # Tuning times each choice on a GPU.
    Autotuner.prune_configs = lambda self, _: self.configs[:1]
    Autotuner._bench = lambda *_, **__: [0.0]
    lines = [f'"{name}": {json.dumps(compute(*case))}' for name, case in CASES.items()]
    FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
