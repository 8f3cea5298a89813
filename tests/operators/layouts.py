"""What the tests share that compare with ONNX, whose images are NCHW."""

import numpy as np
from operator_cases import case

import acl_tvm as acl


def last(x):
    """Move the channels from axis 1 to the end."""
    if isinstance(x, acl.Quantized):
        return acl.Quantized(last(x.values), x.scale, x.zero_point, x.axis)
    return np.ascontiguousarray(np.moveaxis(x, 1, -1))


def each_result(fn, *inputs, gives, within=None, **options):
    """Return a case for each result of an operator that has several."""

    def result(position):
        def pick(*operands, **options):
            return fn(*operands, **options)[position]

        pick.__name__ = f"{fn.__name__}[{position}]"
        return pick

    return [case(result(n), *inputs, gives=x, within=within, **options) for n, x in enumerate(gives)]
