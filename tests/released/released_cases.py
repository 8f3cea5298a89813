"""The programs that the files in each release's folder were written for. Never change one; add new ones."""

import numpy as np

import acl_tvm as acl
from acl_tvm.harness import Case

THREADS = 2


def floats(*shape):
    return np.random.default_rng(0).uniform(-1, 1, shape).astype("float32")


def int8_weights(*shape):
    return acl.Quantized(np.random.default_rng(0).integers(-127, 128, shape, "int8"), 0.01)


def int8_input(*shape):
    return acl.Spec(shape, "int8", scale=0.05, zero_point=-3)


def residual(x):
    return acl.add(acl.conv2d(x, floats(16, 1, 1, 16), floats(16), activation="relu6"), x)


OUT = {"out_scale": 0.2, "out_zero_point": 5}
CASES = {
    "gemm": Case(acl.gemm, [acl.Spec((40, 72)), floats(72, 48)], {"activation": "relu"}),
    "gemv": Case(acl.fully_connected, [acl.Spec((1, 256)), floats(40, 256), floats(40)]),
    "matmul": Case(acl.matmul, [acl.Spec((2, 12, 32), "float16"), acl.Spec((2, 32, 20), "float16")]),
    "convolution": Case(acl.conv2d, [acl.Spec((1, 14, 14, 32)), floats(32, 3, 3, 32)], {"padding": 1}),
    "strided": Case(acl.conv2d, [acl.Spec((1, 17, 17, 3)), floats(16, 3, 3, 3)], {"stride": 2}),
    "residual": Case(residual, [acl.Spec((1, 8, 8, 16))]),
    "depthwise": Case(acl.depthwise_conv2d, [acl.Spec((1, 14, 14, 32)), floats(3, 3, 32)], {"padding": 1}),
    "int8 layer": Case(acl.fully_connected, [int8_input(24, 64), int8_weights(32, 64)], OUT),
    "int8 convolution": Case(acl.conv2d, [int8_input(1, 9, 9, 16), int8_weights(16, 3, 3, 16)], OUT),
    "int8 depthwise": Case(acl.depthwise_conv2d, [int8_input(1, 9, 9, 32), int8_weights(3, 3, 32)], OUT),
    "add": Case(acl.add, [acl.Spec((30, 100)), acl.Spec((100,))]),
    "softmax": Case(acl.softmax, [acl.Spec((8, 100))]),
    "pooling": Case(acl.pool2d, [acl.Spec((1, 12, 12, 16)), "max", 3], {"stride": 2}),
    "transpose": Case(acl.transpose, [acl.Spec((40, 56))]),
}
