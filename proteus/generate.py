"""`proteus generate`: continue a prompt."""

from typing import Any

import torch

from common.device import choose_device, require_memory
from common.errors import UserError, require_number, require_switch, require_text
from common.limits import require_limits
from proteus.loading import load

BEAM_BYTES = 48  # per beam and new token: beam search allocates its buffers before it starts


def command(config: dict[str, Any]) -> None:
    require_limits(config)
    if config["run"] is None:
        raise UserError("No run is given.", "Add run=<the out= of a `proteus train`>.")
    prompt = require_text("prompt", config["prompt"])
    require_number("seed", config["seed"], whole=True, at_least=0, at_most=2**63 - 1)
    options, device = _decoding_options(config), choose_device(config["device"])
    buffers = BEAM_BYTES * options["num_beams"] * options["max_new_tokens"]
    require_memory(buffers, device, "This search", "Lower num_beams or max_new_tokens.")

    model, tokenizer = load(config["run"])
    if config["schedule"]["horizon"] is not None:
        model.stretch_horizon(config["schedule"]["horizon"])
    inputs = tokenizer(prompt, return_tensors="pt").to(device)
    torch.manual_seed(config["seed"])
    tokens = model.to(device).generate(**inputs, **options)[0]
    print(tokenizer.decode(tokens, skip_special_tokens=True))


def _decoding_options(config: dict[str, Any]) -> dict[str, Any]:
    options = {key: config[key] for key in ("max_new_tokens", "num_beams")}
    for key, value in options.items():
        require_number(key, value, whole=True, at_least=1)
    given = {
        key: config[key] for key in ("temperature", "top_k", "top_p") if config[key] is not None
    }
    sampling = {"temperature": 1.0, "top_k": 0, "top_p": 1.0} | given
    require_number("temperature", sampling["temperature"], at_least=0)
    require_number("top_k", sampling["top_k"], whole=True, at_least=0)
    require_number("top_p", sampling["top_p"], above=0, at_most=1)
    do_sample = bool(given) if config["do_sample"] is None else config["do_sample"]
    require_switch("do_sample", do_sample)
    if not do_sample or sampling["temperature"] < 1e-6:
        return options | {"do_sample": False}
    return options | sampling | {"do_sample": True, "temperature": float(sampling["temperature"])}
