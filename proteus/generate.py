"""`proteus generate`: continue a prompt."""

import torch

from common.base.device import changing_shapes, choose_device, require_memory
from common.config.values import Values
from proteus.loading import load, stretch_horizon
from proteus.schema.verbs import GenerateConfig

BEAM_BYTES = 48  # per beam and new token: beam search allocates its buffers before it starts


def command(config: GenerateConfig) -> None:
    device = choose_device(config.device)
    buffers = BEAM_BYTES * config.num_beams * config.max_new_tokens
    require_memory(buffers, device, "This search", "Lower num_beams or max_new_tokens.")

    model, tokenizer = load(config.run)
    if config.schedule.horizon is not None:
        stretch_horizon(model, config.schedule.horizon)
    inputs = tokenizer(config.prompt, return_tensors="pt").to(device)
    torch.manual_seed(config.seed)
    with changing_shapes():
        tokens = model.to(device).generate(**inputs, **_decoding_options(config))[0]
    print(tokenizer.decode(tokens, skip_special_tokens=True))


def _decoding_options(config: GenerateConfig) -> Values:
    options = {"max_new_tokens": config.max_new_tokens, "num_beams": config.num_beams}
    is_tuned = (config.temperature, config.top_k, config.top_p) != (None, None, None)
    do_sample = is_tuned if config.do_sample is None else config.do_sample
    temperature = 1.0 if config.temperature is None else config.temperature
    if not do_sample or temperature < 1e-6:
        return options | {"do_sample": False}
    sampling = {
        "temperature": temperature,
        "top_k": config.top_k or 0,
        "top_p": config.top_p or 1.0,
    }
    return options | sampling | {"do_sample": True}
