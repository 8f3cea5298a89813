"""Reshaping, slicing, padding, gathering, scattering and rearranging, against NumPy and ONNX."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from layouts import each_result, last
from operator_cases import case, check, on_every_target, quantized, random, real, share

import acl_tvm as acl
from acl_tvm.spec import DTYPES
from bench.one_node import reference, runtime, session

MODES = ["constant", "edge", "reflect", "symmetric", "wrap"]


@on_every_target
def test_shapes_and_slices(target, wide):
    x, byte = random((3, 1, 5, 19)), quantized((4, 37))
    cases = [
        case(acl.reshape, x, shape=(-1, 15), gives=x.reshape(-1, 15)),
        case(acl.flatten, x, gives=x.reshape(3, -1)),
        case(acl.squeeze, x, gives=x.squeeze()),
        case(acl.expand_dims, byte, axis=(0, -1), gives=real(byte)[None, ..., None]),
        case(acl.broadcast_to, x, shape=(2, 3, 4, 5, 19), gives=np.broadcast_to(x, (2, 3, 4, 5, 19))),
        case(acl.transpose, x, axes=(2, -1, 0, 1), gives=x.transpose(2, 3, 0, 1)),
        case(acl.transpose, byte, gives=real(byte).T),
        case(acl.reverse, x, axis=(0, 3), gives=x[::-1, ..., ::-1]),
        case(acl.reverse, byte, gives=real(byte)[::-1, ::-1]),
        case(acl.tile, x, reps=(2, 1, 3), gives=np.tile(x, (2, 1, 3))),
        case(
            acl.slice,
            x,
            starts=(1, -2),
            ends=(99, None),
            steps=(2, -3),
            axes=(0, 3),
            gives=x[1::2, ..., -2::-3],
        ),
        case(acl.slice, x, starts=2, ends=1, gives=x[2:1]),
        *each_result(acl.split, x, sections=(4, -2), axis=-1, gives=np.split(x, (4, -2), -1)),
        *each_result(acl.unstack, x, gives=list(x)),
        case(lambda a, b: acl.stack([a, b], -1), x, -x, gives=np.stack([x, -x], -1)),
        case(acl.fill, shape=(3, 7), value=-0.25, dtype="float16", gives=np.full((3, 7), -0.25, "float16")),
        case(acl.fill, shape=9, value=2**63 + 1, dtype="uint64", gives=np.full(9, 2**63 + 1, "uint64")),
        case(acl.pad, byte, pad_width=(1, 2), value=0.5, gives=np.pad(real(byte), (1, 2), constant_values=0.5)),
        *(
            case(
                acl.pad,
                x[:, 0],
                pad_width=(w := ((0, 0), (11, 1), (2, 3))),
                mode=m,
                gives=np.pad(x[:, 0], w, m),
            )
            for m in MODES
        ),
    ]
    check(share(cases, target, wide), target)


@on_every_target
def test_every_type_keeps_its_bits(target, wide):
    def moved(x):
        return acl.gather(acl.pad(acl.transpose(x), 1), [4, -2, 0], 0)

    cases = [
        case(moved, x, gives=np.pad(x.T, 1)[[4, -2, 0]], within=0)
        for x in (random((9, 5), each) for each in DTYPES)
    ]
    check(share(cases, target, wide), target)


@settings(max_examples=12)
@given(st.data())
def test_any_slice_of_any_padding(data):
    x = random(data.draw(arrays.array_shapes(max_dims=3, max_side=11)), "int16")
    widths = [data.draw(st.tuples(st.integers(0, 12), st.integers(0, 12))) for _ in x.shape]
    mode = data.draw(st.sampled_from(MODES))
    padded = np.pad(x, widths, mode)
    cuts = [data.draw(st.slices(extent)) for extent in padded.shape]
    bounds = [[getattr(cut, name) for cut in cuts] for name in ("start", "stop", "step")]
    check([case(lambda x: acl.slice(acl.pad(x, widths, mode), *bounds), x, gives=padded[tuple(cuts)])])


def test_scales_follow_their_channels():
    w = acl.Quantized(random((4, 2, 3), "int8"), [1, 2, 3, 4], axis=0)
    moved = acl.build(lambda w: acl.slice(acl.transpose(acl.flatten(w)), 3, 0, -2, axes=1), w.spec)(w)
    assert (moved.axis, moved.scale.tolist()) == (1, [4, 2])
    np.testing.assert_array_equal(moved.values, w.values.reshape(4, 6).T[:, 3:0:-2])
    with pytest.raises(acl.Error, match="per-channel"):
        acl.reverse(w, 0)


@on_every_target
def test_gather(target, wide):
    x, byte, rng = random((5, 7, 19)), quantized((6, 21)), np.random.default_rng(0)
    some = rng.integers(-7, 7, (2, 9))
    each = rng.integers(-7, 7, (4, 3, 19))
    pairs = rng.integers(-5, 5, (5, 3, 2))
    wild = np.array([6, -7, 2**32, -(2**63), 2**31 - 1, 1, -6])
    cases = [
        case(acl.gather, x, some, axis=1, gives=np.take(x, some, 1)),
        case(acl.gather, x, some.astype("int8"), axis=-1, gives=np.take(x, some, -1)),
        case(acl.gather, byte, wild, gives=np.pad(real(byte)[[1, 0]], ((5, 0), (0, 0)))),
        case(
            acl.gather,
            x[0, 0],
            wild.view("uint64"),
            gives=x[0, 0, [6, 0, 0, 0, 0, 1, 0]] * np.float32([1, 0, 0, 0, 0, 1, 0]),
        ),
        case(
            acl.gather, x, pairs[..., 0], axis=1, batch_dims=1, gives=np.take_along_axis(x, pairs[..., :1], 1)
        ),
        case(acl.gather_elements, x, each, axis=1, gives=runtime("GatherElements", x, each, axis=1)),
        case(acl.gather_nd, x, pairs, gives=runtime("GatherND", x, pairs)),
        case(acl.gather_nd, x, pairs, batch_dims=1, gives=runtime("GatherND", x, pairs, batch_dims=1)),
        case(acl.gather, x[:0], some, gives=np.zeros((2, 9, 7, 19), "float32")),
    ]
    check(share(cases, target, wide, 2), target)


@on_every_target
def test_scatter(target, wide):
    rng = np.random.default_rng(1)
    rows, cells = rng.integers(-9, 9, (4, 5, 1)), rng.integers(-9, 9, (3, 12, 4))

    def merged(function, ufunc, dtype):
        x, updates = random((9, 37), dtype), random((4, 5, 37), dtype)
        ufunc.at(expected := x.copy(), rows[..., 0], updates)
        return case(acl.scatter, x, rows, updates, function=function, gives=expected)

    x, updates, flags = random((3, 9, 5)), random(cells.shape), random((9, 3), "bool")
    wild, image = np.array([[9], [2], [-10], [2**40], [2]]), random((2, 3, 6, 8))
    peaks, places = session("MaxPool", image, outputs=2, kernel_shape=[2, 2], strides=[2, 2])()
    unpooled = runtime("MaxUnpool", peaks, places, kernel_shape=[2, 2], strides=[2, 2])
    cases = [
        merged("add", np.add, "int32"),
        merged("subtract", np.subtract, "float16"),
        merged("multiply", np.multiply, "int8"),
        merged("min", np.minimum, "uint16"),
        merged("max", np.maximum, "float32"),
        case(
            acl.scatter,
            x[0, :, 0].copy(),
            wild,
            x[1, 0],
            gives=np.where(np.arange(9) == 2, x[1, 0, 4], x[0, :, 0]),
        ),
        case(acl.scatter, flags, wild[1:2], ~flags[2:3], gives=flags ^ (np.arange(9) == 2)[:, None]),
        case(
            acl.scatter_elements,
            x,
            cells,
            updates,
            axis=1,
            gives=runtime("ScatterElements", x, cells, updates, axis=1),
        ),
        case(acl.max_unpool2d, peaks, places % image[0].size, size=(6, 8), layout="NCHW", gives=unpooled),
    ]
    check(share(cases, target, wide, 2), target)


def test_threads_keep_the_order_of_updates():
    x = random((300, 200))
    rows = np.random.default_rng(2).integers(0, 300, (900, 1))
    updates = random((900, 200))
    expected = reference("ScatterND", x, rows, updates)
    check(
        [case(lambda *operands: acl.negative(acl.scatter(*operands)), x, rows, updates, gives=-expected)],
        threads=3,
    )


@on_every_target
def test_rearranging(target, wide):
    x, w = random((2, 12, 4, 6)), random((5, 24))
    deep, first = runtime("SpaceToDepth", x, blocksize=2), {"layout": "NCHW"}
    padded = np.pad(last(x), ((0, 0), (1, 1), (0, 3), (0, 0)))
    batches = np.concatenate([padded[:, y::2, x::3] for y in range(2) for x in range(3)])
    shuffled = x.reshape(2, 3, 4, 4, 6).swapaxes(1, 2).reshape(x.shape)
    cases = [
        case(acl.space_to_depth, x, block=2, **first, gives=deep),
        case(acl.space_to_depth, last(x), block=2, gives=last(deep)),
        case(acl.depth_to_space, last(deep), block=2, gives=last(x)),
        case(
            acl.depth_to_space,
            x,
            block=2,
            mode="CRD",
            **first,
            gives=runtime("DepthToSpace", x, blocksize=2, mode="CRD"),
        ),
        case(acl.space_to_batch, last(x), block=(2, 3), padding=(1, (0, 3)), gives=batches),
        case(acl.batch_to_space, np.moveaxis(batches, -1, 1), block=(2, 3), crop=(1, (0, 3)), **first, gives=x),
        case(acl.channel_shuffle, x, groups=3, **first, gives=shuffled),
        case(acl.channel_shuffle, last(x), groups=3, gives=last(shuffled)),
        case(
            acl.convert_fully_connected_weights,
            w,
            input_shape=(2, 3, 4),
            gives=last(w.reshape(5, 2, 3, 4)).reshape(5, 24),
        ),
        case(acl.reorder_weights, w, gives=np.pad(w, ((0, 3), (0, 0))).reshape(2, 4, 24, 1).swapaxes(1, 2)),
    ]
    check(share(cases, target, wide), target)


X, INDEX = acl.Spec((2, 4, 6, 3)), acl.Spec((2, 1), "int32")


@pytest.mark.parametrize(
    "fn, args, message",
    [
        (acl.reshape, (X, (5, -1)), "shape=.*144 elements"),
        (acl.squeeze, (X, 1), "axis=1 must name axes of extent 1"),
        (acl.transpose, (X, (0, 1, 1, 2)), "axes=.*twice"),
        (acl.slice, (X, 0, 1, 0), "no step is 0"),
        (acl.split, (X, 4, 2), "sections=4 must divide"),
        (acl.pad, (X, -1), "pad_width=-1"),
        (acl.pad, (X, 1, "mirror"), "mode='mirror' is not one of"),
        (acl.fill, (3, 300, "int8"), "value=300 must be a whole number from -128 to 127"),
        (acl.tile, (X, 2**30), "2\\*\\*30"),
        (acl.gather, (X, X), "indices is float32"),
        (acl.scatter, (X, INDEX, X.reshaped((2, 4))), "updates has shape"),
        (acl.space_to_depth, (X, 4), "block=4 needs the width"),
        (acl.channel_shuffle, (X, 2), "groups=2"),
    ],
)
def test_bad_arguments(fn, args, message):
    with pytest.raises(acl.Error, match=message):
        acl.validate(fn, *args)
