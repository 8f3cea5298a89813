"""Reductions, softmax and normalisation, against NumPy, SciPy and ACL's integer rules."""

import numpy as np
import pytest
from operator_cases import TARGETS, case, check, on_every_target, quantized, random, real, run, share
from scipy import special

import acl_tvm as acl


def like_numpy(name, x, within=None, **options):
    expected = getattr(np, name)(real(x) if x.dtype.kind == "f" else x, **options)
    dtype = expected.dtype if expected.dtype != "float64" else x.dtype if x.dtype.kind == "f" else "float32"
    return case(getattr(acl, name), x, gives=expected.astype(dtype), within=within, **options)


@on_every_target
def test_reductions(target, wide):
    x, ties = random((5, 19, 37)), random((6, 70), "int8") // 64
    holes = x[0].copy()
    holes[3, [5, 30]], holes[4], holes[5, 7] = np.nan, -np.inf, np.inf
    cases = [like_numpy("sum", x, 1e-5, axis=axis) for axis in (None, 0, 1, 2, (0, 2), ())]
    cases += [like_numpy(name, holes, axis=axis) for name in ("max", "argmax", "argmin") for axis in (0, 1)]
    cases += [
        like_numpy(name, ties, axis=-1, keepdims=True) for name in ("min", "argmin", "sum", "mean", "prod")
    ]
    cases += [like_numpy(name, random((3, 50), "int32"), axis=1) for name in ("sum", "prod", "mean", "max")]
    cases += [
        like_numpy("mean", x.astype("float16"), axis=(1, 2)),
        like_numpy("prod", x, 1e-5, axis=1),
        like_numpy("argmax", ties),
        like_numpy("argmin", np.round(x)),
        like_numpy("argmax", np.where(x > 3, np.nan, np.round(x)).reshape(5, -1), axis=1),
        like_numpy("sum", ties > 0),
        like_numpy("sum", x[:, :0], axis=1),
        case(acl.sum_of_squares, x, axis=2, gives=(real(x) ** 2).sum(2).astype("float32")),
        case(
            acl.argmax,
            ties,
            axis=1,
            last=True,
            dtype="uint32",
            gives=(69 - ties[:, ::-1].argmax(1)).astype("uint32"),
        ),
    ]
    check(share(cases, target, wide), target)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_narrow_integers_are_found_at_their_limits(dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).choice([limits.min, 1, limits.max], (9, 5)).astype(dtype)
    x[:, 0], x[:, 1] = limits.min, limits.max
    cases = [like_numpy(name, x, axis=0) for name in ("argmax", "argmin")]
    cases += [case(acl.argmin, x, axis=0, last=True, gives=8 - x[::-1].argmin(0))]
    check(cases, "host")


@on_every_target
def test_long_sums_stay_accurate(target):
    x = np.full((2**19, 4), 0.1, "float32")
    cases = [
        like_numpy("sum", x, 2e-5),
        like_numpy("mean", x, 2e-6, axis=0),
        like_numpy("sum", x.reshape(-1, 32), 2e-5, axis=0),
    ]
    cases.append(
        case(
            lambda x: acl.multiply(acl.softmax(x), x.size),
            np.float32(random(2**20) > 0) / 10,
            within=2e-5,
            gives=(special.softmax((random(2**20) > 0) / 10) * 2**20).astype("float32"),
        )
    )
    check(cases, target)


def layer_norm(x, axis, gamma=1, beta=0):
    centred = real(x) - real(x).mean(axis, keepdims=True)
    return (centred / np.sqrt((centred**2).mean(axis, keepdims=True) + 1e-5) * gamma + beta).astype(x.dtype)


@on_every_target
def test_softmax_and_normalisation(target, wide):
    x, half = random((3, 21, 37)) * 4, random((2, 5, 6, 3), "float16")
    masked = np.where(random(x.shape, "bool"), x, -np.inf)
    mean, spread, gamma = random(21), np.abs(random(21, seed=1)), random(21, seed=2)
    column = (slice(None), None)
    cases = [case(acl.softmax, x, axis=axis, gives=special.softmax(x, axis)) for axis in (0, 1, 2)]
    cases += [
        case(acl.softmax, masked, gives=special.softmax(masked, -1)),
        case(acl.softmax, half, beta=-0.5, gives=special.softmax(real(half) * -0.5, -1).astype("float16")),
        case(
            acl.log_softmax, x * 50, beta=2, gives=special.log_softmax(real(x * 50) * 2, -1).astype("float32")
        ),
        case(acl.softmax, x[:, :0], gives=x[:, :0]),
        case(
            acl.layer_normalization, x, x[0, 0], x[0, 1], gives=layer_norm(x, -1, x[0, 0], x[0, 1]), within=1e-5
        ),
        case(acl.layer_normalization, x + 1000, gives=layer_norm(x + 1000, -1), within=1e-4),
        case(acl.layer_normalization, half, axis=(1, 2), gives=layer_norm(half, (1, 2))),
        case(
            acl.batch_normalization,
            x,
            mean,
            spread,
            gamma,
            mean,
            layout="NCHW",
            activation="relu",
            gives=np.maximum(
                (x - mean[column]) / np.sqrt(spread + 1e-3)[column] * gamma[column] + mean[column], 0
            ),
        ),
        case(
            acl.batch_normalization,
            half,
            mean[:3],
            spread[:3],
            epsilon=0,
            gives=((half - mean[:3]) / np.sqrt(spread[:3])).astype("float16"),
        ),
        case(
            acl.normalize_planar_yuv,
            half,
            mean[:3],
            spread[:3],
            gives=((half - mean[:3]) / spread[:3]).astype("float16"),
        ),
    ]
    check(share(cases, target, wide, 2), target)


def test_softmax_takes_the_last_axis_and_does_not_overflow():
    result = acl.softmax(np.array([[4, 5, 8], [2, 9, 15], [100, 99, 0], [0, -np.inf, -np.inf]], "float32"))
    np.testing.assert_allclose(result.sum(1), 1, 1e-6)
    np.testing.assert_allclose(result[2], [0.731059, 0.268941, 0], atol=1e-6)
    assert result[3].tolist() == [1, 0, 0]


def test_quantized_results_are_the_nearest_step_and_the_same_everywhere():
    x, long = quantized((9, 45), scale=0.1), quantized((2, 3000), "uint8", 0.3, 0)
    mean, std = quantized(45, seed=1), acl.Quantized(np.arange(20, 65, dtype="int8"), 0.05)
    cases = [
        case(acl.softmax, x, gives=special.softmax(real(x), -1)),
        case(acl.softmax, long, beta=0.5, gives=special.softmax(real(long) / 2, -1)),
        case(acl.log_softmax, x, gives=special.log_softmax(real(x), -1)),
        case(acl.mean, x, axis=0, gives=real(x).mean(0)),
        case(acl.sum, long, axis=1, gives=real(long).sum(1)),
        case(acl.max, x, axis=1, out_scale=0.2, gives=real(x).max(1)),
        case(acl.normalize_planar_yuv, x, mean, std, gives=(real(x) - real(mean)) / real(std)),
    ]
    results = check(cases)
    assert [(y.scale, y.zero_point) for y in results[:3]] == [(1 / 256, -128), (1 / 256, 0), (1 / 16, 127)]
    for target in TARGETS[1:]:
        for each, ours, theirs in zip(cases, results, run(cases, target), strict=True):
            assert np.array_equal(ours.values, theirs.values), str(each)


def high_multiply(a, b):
    return (a * b + 2**30) >> 31


def rounding_shift(x, amount):
    return (abs(x) + (1 << amount >> 1) >> amount) * (1 if x >= 0 else -1)


def saturated(x, bits=32):
    return min(max(x, -(2 ** (bits - 1))), 2 ** (bits - 1) - 1)


def requantized(x, q, shift):
    return rounding_shift(high_multiply(saturated(x << max(-shift, 0)), q), max(shift, 0))


def inverse_root(v):
    if v <= 1:
        return 2**31 - 1, 0
    s = 11
    while v >= 2**29:
        v, s = v // 4, s + 1
    p = (31 - v.bit_length()) // 2 - 1
    half, s, t = rounding_shift(v * 4**p >> 1, 1), s - p, 2**28
    for _ in range(5):
        cube = saturated(64 * high_multiply(high_multiply(t, t), t))
        t = saturated(8 * (high_multiply(3 * 2**27, t) - high_multiply(half, cube)))
    return high_multiply(1518500250, t) << max(-s, 0), max(s, 0)


def qlstm_row(row, weight, bias, scale):
    n, (fraction, exponent) = len(row), np.frexp(np.float32(scale))
    mean = abs(1024 * sum(row)) // n * (1 if sum(row) >= 0 else -1)
    root = inverse_root(int((sum(x * x for x in row) * (2**20 // n) - mean**2) / 2**20))
    sums = [
        requantized(1024 * x - mean, *root) * w + b + 512 >> 10
        for x, w, b in zip(row, weight, bias, strict=True)
    ]
    return [saturated(requantized(v, int(fraction * 2.0**31), -int(exponent) - 12), 16) for v in sums]


@on_every_target
def test_qlstm_layer_normalization_has_acls_bits(target, wide):
    assert [inverse_root(v) for v in (4, 100, 12345)] == [(1073741828, 0), (214748363, 0), (309246148, 4)]
    x = random((18, 37), "int16") >> np.arange(18).clip(0, 15).astype("int16")[:, None]
    x[16], x[17] = 5, np.resize([32767, -32768], 37)
    # Far above the mean, this row's variance comes out as 1, so that its outliers take every bit there is.
    lopsided = np.full((1, 61681), 32767, "int16")
    lopsided[0, :8] = -32768
    scales = share([3e-5, 2**-12, 0.24, 0.26, 1e-8, 7e-9, 1e-9], target, wide)
    cases = []
    for rows, scale in [(x, scale) for scale in scales] + [(lopsided, scale) for scale in scales[-2:]]:
        weight, bias = quantized(rows.shape[1], "int16", scale, 0), random(rows.shape[1], "int32")
        weight.values[:4], bias[:4] = [-32768, -32768, 32767, 32767], [2**31 - 1, -(2**31)] * 2
        weight.values[8::2] >>= 11
        bias[8:] >>= np.arange(8, len(bias), dtype="int32") % 27
        cases.append(case(acl.qlstm_layer_normalization, acl.Quantized(rows, 1e-3), weight, bias, gives=None))
    results = list(run(cases, target))
    rows, weight, bias = cases[0].inputs  # a small constant bias is not checked as the kernel runs
    cases.append(cases[0]._replace(inputs=(rows, weight, bias >> 3)))
    results.append(acl.build(acl.qlstm_layer_normalization, rows.spec, weight, bias >> 3, target=target)(rows))
    for each, result in zip(cases, results, strict=True):
        rows, weight, bias = each.inputs
        operands = weight.values.tolist(), bias.tolist(), weight.scale
        assert result.scale == 2**-12
        assert result.values.tolist() == [qlstm_row(row, *operands) for row in rows.values.tolist()]


X = acl.Spec((2, 0, 3))


@pytest.mark.parametrize(
    "fn, args, options, message",
    [
        (acl.sum, (X,), {"axis": 3}, "axis=3"),
        (acl.sum, (X,), {"axis": (0, -3)}, "twice"),
        (acl.max, (X,), {"axis": 1}, "no elements"),
        (acl.argmax, (X,), {"axis": 0, "dtype": "int8"}, "dtype='int8'"),
        (acl.softmax, (acl.Spec(3, "int32"),), {}, "x is int32"),
        (acl.softmax, (X,), {"beta": np.nan}, "beta=nan"),
        (acl.batch_normalization, (X, acl.Spec(2), acl.Spec(3)), {}, "mean has shape"),
        (acl.layer_normalization, (X, acl.Spec(4)), {}, "gamma"),
    ],
)
def test_bad_arguments_are_named(fn, args, options, message):
    with pytest.raises(acl.Error, match=message):
        acl.validate(fn, *args, **options)
