"""Three-dimensional, transposed and FFT convolution, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from layouts import last
from operator_cases import case, check, on_every_target, quantized, random, real, share

import acl_tvm as acl
from bench.one_node import runtime

OUT = {"out_scale": 0.5, "out_zero_point": 30}


def floats(x):
    if isinstance(x, acl.Quantized) and x.axis is not None:
        return x.values * x.scale.reshape(-1, *[1] * (x.values.ndim - 1))
    return real(x).astype("float32")


def convolved(fn, x, w, *, stride=1, padding=0, dilation=1, groups=1, first=False, **options):
    """Return a case for NCHW operands, with constant weights and a bias."""
    rank, outputs, byte = len(x.shape) - 2, w.shape[0], isinstance(x, acl.Quantized)
    bias = random(outputs, "int16").astype("int32") // 16 if byte else random(outputs, x.dtype.name)
    steps = (bias * x.scale * w.scale if byte else bias).astype("float32")
    pads = np.broadcast_to(padding, (rank, 2))
    window = {
        "strides": np.broadcast_to(stride, rank).tolist(),
        "dilations": [dilation] * rank,
        "pads": pads.T.ravel().tolist(),
    }
    if fn is acl.conv2d_transpose:
        swapped = (
            floats(w)
            .reshape(groups, -1, *w.shape[1:])
            .swapaxes(1, 2)
            .reshape(-1, outputs // groups, *w.shape[2:])
        )
        extra = [options.get("output_padding", 0)] * 2
        expected = runtime(
            "ConvTranspose", floats(x), swapped, steps, group=groups, output_padding=extra, **window
        )
    else:
        expected = runtime("Conv", floats(x), floats(w), steps, group=groups, **window)
    if fn is not acl.fft_conv2d:
        options |= {"stride": stride, "dilation": dilation, "groups": groups}
    options |= {"padding": pads.tolist(), "layout": ("NC{}" if first else "N{}C").format("DHW"[-rank:])}
    x, w, expected = (each if first else last(each) for each in (x, w, expected))

    def layer(x, **options):
        return fn(x, w, bias, **options)

    layer.__name__ = f"{fn.__name__} with {w.shape}"
    within = 1.01 if byte else 5e-3 if x.dtype == "float16" else 1e-4
    return case(layer, x, gives=expected if byte else expected.astype(x.dtype), within=within, **options)


def filters(*shape):
    return acl.Quantized(random(shape, "int8"), np.linspace(0.002, 0.004, shape[0]), axis=0)


@on_every_target
def test_conv3d(target, wide):
    cases = [
        convolved(
            acl.conv3d,
            random((2, 4, 5, 6, 7)),
            random((6, 2, 3, 2, 3)),
            stride=(2, 1, 2),
            padding=(1, 0),
            groups=2,
        ),
        convolved(acl.conv3d, quantized((1, 3, 4, 5, 5)), filters(5, 3, 2, 3, 1), padding=1, **OUT),
        convolved(
            acl.conv3d,
            random((1, 3, 5, 4, 4), "float16"),
            random((4, 3, 2, 1, 1), "float16"),
            dilation=2,
            first=True,
        ),
    ]
    check(share(cases, target, wide), target)


@on_every_target
def test_conv2d_transpose(target, wide):
    x, fn = random((2, 6, 4, 5)), acl.conv2d_transpose
    cases = [
        convolved(fn, x, random((9, 6, 4, 4)), stride=2, padding=1),
        convolved(fn, x, random((10, 3, 3, 3)), stride=2, padding=1, output_padding=1, groups=2),
        convolved(
            fn, quantized((1, 6, 4, 5), "uint8", zero_point=120), filters(5, 6, 3, 2), stride=(2, 3), **OUT
        ),
        convolved(
            fn, quantized((1, 6, 4, 5)), quantized((5, 6, 2, 2), scale=0.003), stride=2, first=True, **OUT
        ),
        convolved(fn, x, random((6, 1, 3, 3)), stride=2, groups=6, dilation=2, padding=(3, 0)),
        convolved(fn, x.astype("float16"), random((3, 6, 2, 3), "float16"), padding=1),
    ]
    check(share(cases, target, wide), target)


@settings(max_examples=8)
@given(
    *[st.integers(1, 4)] * 3,
    st.integers(1, 2),
    st.tuples(st.integers(0, 4), st.integers(0, 4)),
    st.integers(1, 2),
)
def test_any_transposed_window(extent, size, stride, dilation, padding, channels):
    assume(stride * (extent - 1) + dilation * (size - 1) + 1 > sum(padding))
    x, w = random((1, channels, extent, extent + 1)), random((2, channels, size, size))
    check([convolved(acl.conv2d_transpose, x, w, stride=stride, padding=padding, dilation=dilation)])


def test_transposing_equals_convolving_the_spread_image():
    x, w = random((1, 3, 4, 2)), random((3, 3, 3, 2))
    spread = acl.insert_zeros(x, 2, 2)
    np.testing.assert_array_equal(spread[:, 2:-2:2, 2:-2:2], x)
    assert np.count_nonzero(spread) == x.size
    expected = acl.conv2d(spread, w[:, ::-1, ::-1])[:, :6, :8]
    np.testing.assert_allclose(acl.conv2d_transpose(x, w, stride=2, padding="same"), expected, atol=1e-5)


@on_every_target
def test_fft_conv2d(target, wide):
    cases = [convolved(acl.fft_conv2d, random((2, 3, 9, 11)), random((4, 3, 3, 3)), padding=1)]
    if wide:
        cases += [
            convolved(acl.fft_conv2d, random((1, 5, 30, 21)), random((2, 5, 9, 5)), padding=(4, 1), first=True),
            convolved(acl.fft_conv2d, random((1, 2, 3, 8), "float16"), random((2, 2, 1, 2), "float16")),
        ]
    check(cases, target)


def test_fft_conv2d_with_a_filter_of_one_row():
    check([convolved(acl.fft_conv2d, random((1, 1, 2, 3)), random((1, 1, 1, 2)))])


@pytest.mark.parametrize(
    "fn, shapes, options, message",
    [
        (acl.conv3d, [(1, 2, 2, 2, 3), (4, 3, 1, 1, 3)], {}, "window of 3 cells"),
        (acl.conv3d, [(1, 2, 2, 2, 3), (4, 1, 1, 1, 2)], {}, "x has 3 channels"),
        (acl.conv2d_transpose, [(1, 2, 2, 3), (4, 1, 1, 3)], {"padding": 1}, "padding=1 must leave one"),
        (acl.fft_conv2d, [(2, 2, 3), (4, 1, 1, 3)], {}, "must have 4 axes"),
    ],
)
def test_bad_arguments(fn, shapes, options, message):
    with pytest.raises(acl.Error, match=message):
        acl.validate(fn, *map(acl.Spec, shapes), **options)
