"""`mone bench`: the time and memory of writing, answering and a training step."""

from collections.abc import Iterator

import torch

from common.bench import Bench, Timed, training_step
from common.train.footprint import Footprint, require_room
from common.train.parallelize import parallelize
from mone.schema.training import BenchConfig
from mone.training.building import untrained_model
from mone.training.trainable import TrainableMoNe
from mone.verbs.cost import Counter, Meter

QUESTION, ANSWER = 64, 16  # tokens


def command(config: BenchConfig) -> None:
    bench = Bench(config, ("write", "answer", "step"))
    bench.run(_cases(config, bench))


def _cases(config: BenchConfig, bench: Bench) -> Iterator[Timed]:
    batch = config.data.micro_batch_size
    with torch.device("meta"):
        shape = TrainableMoNe(untrained_model(config), config)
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
            trainable = TrainableMoNe(model, config)
            parallelize(trainable, config.activation_checkpointing)
            context = torch.randint(256, (batch, length), device=bench.device)
            step = training_step(trainable, config, context[:, :QUESTION], bench.autocast, context)
            yield Timed(
                "training step", length, batch * length, step, sizes.weights + sizes.optimizer
            )
