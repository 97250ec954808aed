"""ONNX Runtime's own CPU kernel for the matrix rules, as a peer and as an independent check."""

from collections.abc import Callable

import onnxruntime
import torch
from onnx import TensorProto, helper
from torch import Tensor

# Our ops, by their `update_rule` there. KDA is the gated delta rule with a decay per coordinate.
RULES = {
    "gated_deltanet": "gated_delta",
    "deltanet": "delta",
    "retnet": "gated",
    "kda": "gated_delta",
}
INPUTS = ("q", "k", "v", "state", "log_decay", "beta")  # in the operator's order
OUTPUTS = ("output", "next_state")


def linear_attention(name: str, inputs: dict[str, Tensor]) -> Callable[[], list]:
    """Return a call of `com.microsoft.LinearAttention` on the float32 arguments of our op `name`.

    It runs on as many threads as torch does, and returns two arrays: the output [B, T, H * V] and
    the state [B, H, K, V].
    """
    heads = inputs["v"].shape[2]
    node = helper.make_node(
        "LinearAttention",
        [key if key in inputs else "" for key in INPUTS],
        OUTPUTS,
        domain="com.microsoft",
        update_rule=RULES[name],
        q_num_heads=heads,
        kv_num_heads=heads,
        scale=1.0,
    )
    given, results = (
        [helper.make_tensor_value_info(key, TensorProto.FLOAT, None) for key in keys]
        for keys in (inputs, OUTPUTS)
    )
    model = helper.make_model_gen_version(
        helper.make_graph([node], name, given, results), opset_imports=[helper.make_opsetid("", 21)]
    )
    model.opset_import.append(helper.make_opsetid(node.domain, 1))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    arrays = {
        key: (x if key == "state" else x.flatten(2)).detach().numpy() for key, x in inputs.items()
    }
    return lambda: session.run(OUTPUTS, arrays)
