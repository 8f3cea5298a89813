"""Pooling, im2col, col2im and concatenation, against NumPy's sliding windows."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from operator_cases import TARGETS, case, check, on_every_target, quantized, random, real, share

import acl_tvm as acl


def windows(x, size, stride, padding, dilation, fill):
    """(N, *outputs, C, cells) for an x with its channels last."""
    rank = x.ndim - 2
    padded = np.pad(x, [(0, 0), *padding, (0, 0)], constant_values=fill)
    spans = [dilation * (each - 1) + 1 for each in size]
    found = sliding_window_view(padded, spans, range(1, rank + 1))
    found = found[
        (
            slice(None),
            *(slice(None, None, step) for step in stride),
            slice(None),
            *[slice(None, None, dilation)] * rank,
        )
    ]
    return found.reshape(*found.shape[:-rank], -1)


def pooled(x, kind, size, stride, padding, dilation=1, exclude_padding=False, first=False, **out):
    """Return cases for x, which is given with its channels last, and is moved if they are to be `first`."""
    rank, values = len(size), real(x)

    def cells(x, fill):
        return windows(x, size, stride, padding, dilation, fill)

    def moved(x):
        if isinstance(x, acl.Quantized):
            return acl.Quantized(moved(x.values), x.scale, x.zero_point)
        return np.ascontiguousarray(np.moveaxis(x, -1, 1)) if first else x

    count = cells(np.ones(x.shape), 0 if exclude_padding else 1).sum(-1)
    if kind == "avg":
        expected = cells(values, 0).sum(-1) / count
    elif kind == "l2":
        expected = np.sqrt(cells(values**2, 0).sum(-1) / count)
    elif kind == "max":
        expected = cells(values, -np.inf).max(-1)
    else:
        places = np.arange(values[0].size).reshape(moved(values[:1]).shape)
        places = np.broadcast_to(np.moveaxis(places, 1, -1) if first else places, x.shape)
        expected = np.take_along_axis(cells(places, -1), cells(values, -np.inf).argmax(-1)[..., None], -1)[
            ..., 0
        ]
    pool = acl.pool2d if rank == 2 else acl.pool3d
    options = {"size": size, "stride": stride, "padding": padding, "dilation": dilation, **out}
    options["layout"] = ("NC{}" if first else "N{}C").format("DHW"[-rank:])
    if kind == "indices":
        return case(lambda x, **options: pool(x, "max", return_indices=True, **options)[1], moved(x),
                    gives=moved(expected.astype("int32")), **options)  # fmt: skip
    expected = moved(expected if isinstance(x, acl.Quantized) else expected.astype(x.dtype))
    return case(pool, moved(x), kind=kind, exclude_padding=exclude_padding, gives=expected, **options)


@on_every_target
def test_pooling(target, wide):
    x, byte, ones, none = random((2, 9, 23, 19)), quantized((1, 9, 40, 35)), ((1, 1), (1, 1)), ((0, 0), (0, 0))
    ties, holes = np.round(x), np.where(x > 2, np.nan, np.where(x < 0, -np.inf, x))
    cases = [
        pooled(holes, "max", (3, 3), (2, 2), ones),
        pooled(x, "max", (3, 3), (2, 2), ones, first=True),
        pooled(ties, "indices", (2, 3), (2, 1), ((0, 1), (1, 1))),
        pooled(ties, "indices", (2, 2), (2, 2), none, first=True),
        pooled(x.astype("float16"), "avg", (3, 3), (1, 1), ones, exclude_padding=True),
        pooled(x, "avg", (3, 2), (1, 1), ((2, 0), (0, 1)), dilation=2, first=True),
        pooled(x, "l2", (7, 7), (3, 3), ((3, 3), (2, 2))),
        pooled(x, "avg", (9, 23), (1, 1), none),
        pooled(x, "max", (9, 23), (1, 1), none, first=True),
        pooled(byte, "max", (3, 3), (1, 1), ones),
        pooled(byte, "max", (2, 2), (2, 2), none, first=True, out_scale=0.04),
        pooled(byte, "avg", (3, 3), (2, 2), ones),
        pooled(byte, "avg", (9, 40), (1, 1), none, out_scale=0.01, out_zero_point=7),
        pooled(byte, "l2", (2, 2), (1, 2), ones, exclude_padding=True),
        pooled(random((1, 4, 5, 6, 3)), "avg", (2, 3, 2), (1, 2, 2), ((1, 0), *ones), exclude_padding=True),
    ]
    check(share(cases, target, wide, 2), target)


@st.composite
def poolings(draw):
    size, stride = (draw(st.tuples(*[st.integers(1, most)] * 2)) for most in (4, 3))
    padding = tuple(draw(st.tuples(*[st.integers(0, cells - 1)] * 2)) for cells in size)
    shape = draw(st.tuples(st.integers(1, 2), st.integers(1, 12), st.integers(1, 40), st.integers(1, 40)))
    assume(
        all(extent + sum(pad) >= cells for extent, pad, cells in zip(shape[1:3], padding, size, strict=True))
    )
    x = draw(st.sampled_from([random, quantized]))(shape)
    kind = draw(st.sampled_from(["max", "avg", "indices"]))
    return pooled(
        x, kind, size, stride, padding, exclude_padding=draw(st.booleans()), first=draw(st.booleans())
    )


@on_every_target
def test_any_window(target, wide):
    @settings(max_examples=60 if wide else 8 if target == "host" else 3)
    @given(st.lists(poolings(), min_size=2, max_size=2))
    def agrees(cases):
        check(cases, target)

    agrees()


def test_a_ceil_mode_average_counts_no_cell_past_the_padding():
    x = np.arange(1, 17, dtype="float32").reshape(1, 4, 4, 1)
    result = acl.pool2d(x, "avg", 3, stride=2, padding=1, ceil_mode=True)[0, :, :, 0]
    np.testing.assert_allclose(result, [[14 / 9, 10 / 3, 2], [19 / 3, 11, 6], [4.5, 7.5, 4]], 1e-6)
    assert acl.pool2d(x, "avg").item() == 8.5


@on_every_target
def test_patches_and_concatenation(target, wide):
    x, byte, window = random((2, 7, 9, 6)), quantized((1, 6, 5, 3)), ((3, 2), (2, 1), ((1, 1), (0, 1)), 1)
    options = dict(zip(("size", "stride", "padding", "dilation"), window, strict=True))
    cells = windows(x, *window, 0).reshape(2, -1, 6, 6)
    rows = windows(real(byte), *window, 0).swapaxes(-1, -2).reshape(1, -1, 18)
    cases = [
        case(acl.im2col, x, gives=cells.swapaxes(2, 3).reshape(2, -1, 36), **options),
        case(
            acl.im2col,
            np.moveaxis(x, 3, 1),
            layout="NCHW",
            groups=2,
            gives=cells.reshape(2, -1, 2, 18).swapaxes(1, 2),
            **options,
        ),
        case(
            acl.im2col,
            byte,
            has_bias=True,
            gives=np.pad(rows, [(0, 0), (0, 0), (0, 1)], constant_values=1),
            **options,
        ),
        case(acl.col2im, x, size=(3, 3), layout="NCHW", gives=x.swapaxes(2, 3).reshape(2, 42, 3, 3)),
    ]
    for axis, extents in ((0, (2, 0, 1)), (2, (3, 1)), (3, (1, 37, 2, 16, 5))):
        parts = [random(tuple(n if each == axis else 3 for each in range(4)), "float16") for n in extents]
        cases.append(
            case(
                lambda *xs, axis: acl.concatenate(xs, axis=axis),
                *parts,
                axis=axis,
                gives=np.concatenate(parts, axis),
            )
        )
    check(share(cases, target, wide, 2), target)


@pytest.mark.parametrize("target", TARGETS[::2])
@pytest.mark.parametrize(
    "options, message",
    [
        ({"kind": "max", "size": 3}, "does not fit"),
        ({"kind": "mean", "size": 2}, "kind='mean'"),
        ({"kind": "max", "size": 2, "padding": 2}, "no cell of the input"),
        ({"kind": "avg", "size": 2, "stride": 0}, "stride=0"),
        ({"kind": "avg", "size": 2, "return_indices": True}, "return_indices"),
    ],
)
def test_impossible_windows_are_refused(target, options, message):
    with pytest.raises(acl.Error, match=message):
        acl.validate(acl.pool2d, acl.Spec((1, 2, 2, 1)), target=target, **options)
