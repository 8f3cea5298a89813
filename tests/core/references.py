"""What products and convolutions should give, in NumPy's float64 and Python's integers."""

import numpy as np

import acl_tvm as acl
from acl_tvm.spec import spec_of

TARGETS = ["host", "rpi5", "mali-g610"]


def draw(shape, dtype="float32", seed=0):
    rng = np.random.default_rng([seed, *shape])
    if "float" in dtype:
        return rng.uniform(-1, 1, shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def exact(x):
    """Floats in float64, and integers less their zero point."""
    if isinstance(x, acl.Quantized):
        return x.values.astype("int64") - x.zero_point
    return x.astype("float64" if "float" in x.dtype.name else "int64")


def run(fn, *inputs, **settings):
    """Build for these run-time inputs, and run behind guard pages."""
    return acl.build(fn, *map(spec_of, inputs), **settings).on(guard=True)(*inputs)


def assert_close(result, expected, share=None):
    """Integers must be equal. Floats may differ by a share of the largest value, which follows their type."""
    result = result.values if isinstance(result, acl.Quantized) else result
    assert result.shape == np.shape(expected)
    if "float" not in result.dtype.name:
        np.testing.assert_array_equal(result, expected)
        return
    share = share or {"float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}[result.dtype.name]
    np.testing.assert_allclose(
        result.astype("float64"), expected, rtol=0, atol=share * np.abs(expected).max(initial=1)
    )


def correlate(x, w, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1), groups=1):
    """NHWC with OHWI."""
    x, w = np.pad(exact(x), ((0, 0), *padding, (0, 0))), exact(w)
    spans = [gap * (size - 1) + 1 for gap, size in zip(dilation, w.shape[1:3], strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, (1, 2))
    windows = windows[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]
    pairs = zip(np.split(windows, groups, 3), np.split(w, groups), strict=True)
    return np.concatenate([np.einsum("byxcij,oijc->byxo", part, filters) for part, filters in pairs], 3)


def req(x, q, shift):
    """ACL's fixed-point scaling: a rounded high multiply, then a shift that rounds halves away from zero."""
    x, q, shift = (np.asarray(each, "int64") for each in (x, q, shift))
    high = (np.clip(x << np.maximum(-shift, 0), -(2**31), 2**31 - 1) * q + 2**30) >> 31
    right = np.maximum(shift, 0)
    return np.sign(high) * ((np.abs(high) + ((1 << right) >> 1)) >> right)


def requantized(sums, multiplier, zero_point, low, high):
    fraction, exponent = np.frexp(np.asarray(multiplier, "float32").astype("float64"))
    return np.clip(req(sums, np.round(fraction * 2**31), -exponent) + zero_point, low, high)
