"""A block compiles as one graph, around its fused kernel."""

import pytest
import torch

from common.train.parallelize import parallelize
from tests.helpers import MODELS, micro_model, random_ids

QUICK = ("titans", "comba")


def gradients(model, tokens):
    loss = model.score(tokens, tokens).loss
    return torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize(
    "keys",
    [
        *QUICK,
        *(
            pytest.param(keys, marks=pytest.mark.slow)
            for keys in (
                *(name for name in MODELS if name not in (*QUICK, "kda")),  # see tests/gpu/
                "titans schedule.axis=values",
                "comba schedule=learned",
            )
        ),
    ],
)
def test_all_blocks_and_steps_share_one_graph_under_checkpointing(keys):
    graphs = []

    def counting(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    eager, model = (micro_model(*keys.split()).train() for _ in range(2))
    for block in parallelize(model, checkpointing=True).repeated_blocks():
        block.compile(backend=counting)
    for step in range(2):
        tokens = random_ids(2, 32, seed=step)
        torch.testing.assert_close(gradients(model, tokens), gradients(eager, tokens))
    assert len(graphs) == 1 < len(model.repeated_blocks())
    # The graph is the whole block, and not the only piece that is left of it.
    weights = [node for node in graphs[0].graph.nodes if "parameters" in node.name]
    assert sum(node.op == "placeholder" for node in weights) == len([*block.parameters()])
