"""`mone bench`: the time and memory of writing, answering and a training step."""

from collections.abc import Iterator
from typing import Any

import torch

from common.bench import Bench, Timed, training_step
from common.errors import UserError, require_number
from common.train.footprint import Footprint, require_room
from common.train.parallelize import parallelize
from mone.training.trainable import TrainableMoNe
from mone.verbs.cost import Counter, Meter
from mone.verbs.train import untrained_model

QUESTION, ANSWER = 64, 16  # tokens


def command(config: dict[str, Any]) -> None:
    bench = Bench(config, ("write", "answer", "step"))
    require_number(
        "data.micro_batch_size", config["data"]["micro_batch_size"], whole=True, at_least=1
    )
    if config["method"]["name"] != "mone":
        raise UserError(
            "Only MoNe itself is timed.", "Leave out method=; `mone cost` also has icl."
        )
    bench.run(_cases(config, bench))


def _cases(config: dict[str, Any], bench: Bench) -> Iterator[Timed]:
    batch = config["data"]["micro_batch_size"]
    with torch.device("meta"):
        shape = TrainableMoNe(untrained_model(config), {}, 1, 1)
    require_room(shape, 1, batch * max(bench.lengths) * ("step" in bench.what), bench.device)
    model, sizes = untrained_model(config).to(bench.device), Footprint.of(shape, 1, 0)
    meter, counter = Meter(model, QUESTION, ANSWER), Counter(shape.model, QUESTION, ANSWER)
    for length in bench.lengths:
        for phase, tokens in (("write", length), ("answer", QUESTION + ANSWER)):
            if phase in bench.what:
                flops = 2 * counter.count(phase, "mone", length) / tokens
                task = bench.autocast()(meter.task(phase, "mone", length))
                yield Timed(phase, length, tokens, task, sizes.weights, flops)
        if "step" in bench.what:
            trainable = TrainableMoNe(model, {}, 1, config["adapter_lr_share"])
            parallelize(trainable, config["activation_checkpointing"])
            context = torch.randint(256, (batch, length), device=bench.device)
            step = training_step(trainable, config, context[:, :QUESTION], bench.autocast, context)
            yield Timed(
                "training step", length, batch * length, step, sizes.weights + sizes.optimizer
            )
