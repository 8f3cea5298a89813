"""One ONNX operator, run by ONNX Runtime or by ONNX's reference."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from acl_tvm.spec import Array


def _model(
    op: str, inputs: list[Any], live: int, outputs: int, opset: int, attributes: dict[str, Any]
) -> onnx.ModelProto:
    """The first `live` inputs are given at run time, and the others are constants. None leaves one out."""
    names = ["" if x is None else f"x{position}" for position, x in enumerate(inputs)]
    results = [f"y{position}" for position in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, **attributes)],
        op,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in zip(names, inputs[:live], strict=False)
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [
            numpy_helper.from_array(np.asarray(x), name)
            for name, x in zip(names[live:], inputs[live:], strict=True)
            if name
        ],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def session(
    op: str, *inputs: Any, live: int = 1, outputs: int = 1, opset: int = 20, **attributes: Any
) -> Callable[[], list[Array]]:
    """Return a call of ONNX Runtime, on one thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    model = _model(op, list(inputs), live, outputs, opset, attributes)
    running = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feeds = {f"x{position}": x for position, x in enumerate(inputs[:live])}
    return lambda: running.run(None, feeds)


def runtime(op: str, *inputs: Any, **attributes: Any) -> Array:
    return session(op, *inputs, **attributes)()[0]


def reference(op: str, *inputs: Any, opset: int = 20, **attributes: Any) -> Array:
    model = _model(op, list(inputs), 0, 1, opset, attributes)
    return np.asarray(ReferenceEvaluator(model).run(None, {})[0])  # type: ignore[index]
