"""A call of every operator, on a small or a large input, beside the same work in NumPy or ONNX Runtime.

NumPy is the peer where it has the function. Its views are copied, since our results are arrays of their own.
Images are NHWC here and NCHW in ONNX Runtime, each side's best, unless a case says NCHW.
"""

from bench.operators import arrays, layers

FAMILIES = [
    arrays.elementwise,
    arrays.reducing,
    layers.normalising,
    arrays.moving,
    layers.windowed,
    layers.multiplying,
    layers.recurrent,
    layers.detecting,
    layers.transforming,
]
SIZES = {"small": 16, "large": 1024}  # the side of a matrix; the other inputs are of about as many elements
