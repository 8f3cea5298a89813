"""Runs an OpenCL program in a process of its own, so that a crash or a hang in the driver is only an Error."""

import pickle
import sys
from collections.abc import Sequence

import numpy as np

from acl_tvm.errors import Error
from acl_tvm.lowered import Lowered
from acl_tvm.runners import process
from acl_tvm.runners.opencl import OpenClRunner
from acl_tvm.spec import Array


def run(lowered: Lowered, inputs: Sequence[Array]) -> list[Array]:
    """Return the outputs of a guarded run."""
    request = memoryview(pickle.dumps((lowered, list(inputs))))
    finished = process.exchange([sys.executable, "-m", __name__], [request], process.timeout())
    if finished.status != 0:
        event = "hung" if finished.status is None else f"ended with status {finished.status}"
        raise Error(f"the OpenCL program {event}: {finished.errors[-200:]}")
    return list(pickle.loads(finished.output))


def _serve() -> None:
    lowered, inputs = pickle.load(sys.stdin.buffer)
    outputs = [np.empty(spec.shape, spec.dtype) for spec in lowered.outputs]
    OpenClRunner(lowered, guard=True).run(inputs, outputs)
    pickle.dump(outputs, sys.stdout.buffer)


if __name__ == "__main__":
    _serve()
