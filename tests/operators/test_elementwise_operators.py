"""Arithmetic, logic, activations and conversions, against NumPy and SciPy."""

import numpy as np
import pytest
from operator_cases import TARGETS, case, check, on_every_target, quantized, random, real, run, share
from scipy import special

import acl_tvm as acl

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SPECIAL = np.array(
    [0.0, -0.0, 1, -1, 0.5, -2.5, 2, 3, -3, 1e-40, 1e30, -1e30, np.inf, -np.inf, np.nan], "float32"
)
COMPARISONS = "equal not_equal less less_equal greater greater_equal".split()


def like_numpy(name, *inputs, **options):
    expected = getattr(np, name)(*inputs)
    expected = expected.astype("float32") if expected.dtype == "float64" else expected
    return case(getattr(acl, name), *inputs, gives=expected, **options)


def edges(dtype):
    limits = np.iinfo(dtype)
    return np.array([limits.min, limits.min + 1, -1 if limits.min else 2, 0, 1, 7, 100, limits.max], dtype)


@on_every_target
def test_floats_follow_numpy_through_nan_and_infinity(target, wide):
    a, b = SPECIAL[:, None], SPECIAL
    cases = [like_numpy(name, a, b) for name in "add subtract multiply divide minimum maximum power".split()]
    cases += [like_numpy(name, a, b) for name in (*COMPARISONS, "logical_and", "logical_or", "logical_xor")]
    unary = (
        "exp log sqrt reciprocal sin cos tanh negative abs square sign round floor ceil trunc isnan logical_not"
    )
    cases += [like_numpy(name, SPECIAL) for name in unary.split()]
    half, brain = random((3, 1, 21), "float16"), random((5, 21), "bfloat16")
    cases += [
        like_numpy("multiply", half, random((5, 1), "float16")),
        like_numpy("add", brain, brain[0]),
        like_numpy("add", half, random(21, "int16")),
        like_numpy("where", random((5, 1), "bool"), half, half[:1]),
        case(acl.multiply, a, b, scale=0, gives=a * b * 0),
        case(acl.rsqrt, SPECIAL, gives=1 / np.sqrt(SPECIAL)),
        case(acl.erf, SPECIAL, gives=special.erf(SPECIAL)),
        case(acl.squared_difference, a, b, gives=(a - b) ** 2),
        case(acl.prelu, a, b, gives=np.where(a > 0, a, a * b)),
        case(acl.add_mul_add, half, half, half[0], half[1], activation="relu",
             gives=np.maximum(2 * real(half) * half[0] + half[1], 0).astype("float16")),
    ]  # fmt: skip
    check(share(cases, target, wide, 2), target)


@on_every_target
def test_integers_wrap_or_saturate(target, wide):
    cases = []
    for dtype in (
        "uint8",
        "int16",
        "int32",
        "uint32",
        "int64",
        *(("int8", "uint16", "uint64") if wide else ()),
    ):
        a, b, limits = edges(dtype)[:, None], edges(dtype), np.iinfo(dtype)
        cases += [like_numpy(name, a, b) for name in ("add", "subtract", "multiply", "floor_divide")]
        for name in ("add", "subtract", "multiply") * (
            dtype in ("uint8", "int32") or (wide and limits.bits < 64)
        ):
            exact = getattr(np, name)(a.astype(object), b.astype(object)).clip(limits.min, limits.max)
            cases.append(case(getattr(acl, name), a, b, saturate=True, gives=exact.astype(dtype)))
    a, b, byte = edges("int16")[:, None], edges("int16"), edges("uint8")
    product = a.astype("int64") * b
    cases += [
        like_numpy(name, a, byte)
        for name in "add maximum less divide bitwise_and bitwise_or bitwise_xor".split()
    ]
    cases += [like_numpy(name, edges("int32")) for name in "negative abs square sign bitwise_not".split()]
    cases += [
        case(acl.add, byte, byte, out_dtype="int16", gives=byte.astype("int16") * 2),
        case(acl.multiply, a, b, scale=1 / 8, gives=np.trunc(product / 8).astype("int64").astype("int16")),
        case(acl.multiply, a, b, scale=1 / 255, saturate=True,
             gives=np.rint(product / 255).clip(-32768, 32767).astype("int16")),
        case(acl.divide, a[1:], b[4:], rounding="trunc", gives=np.trunc(a[1:] / b[4:]).astype("int16")),
        case(acl.squared_difference, a, b, gives=(a - b) ** 2),
        case(acl.clip, edges("int64"), high=2**60 + 1, gives=edges("int64").clip(None, 2**60 + 1)),
        case(acl.clip, b, low=-1, high=7, gives=b.clip(-1, 7)),
        case(lambda x: acl.less(acl.add(x, 1), x), edges("int32"), gives=edges("int32") + 1 < edges("int32")),
    ]  # fmt: skip
    check(share(cases, target, wide), target)


ACTIVATIONS = {
    ("identity",): lambda x: x,
    ("linear", 2, -1): lambda x: 2 * x - 1,
    ("relu",): lambda x: np.maximum(x, 0),
    ("relu6",): lambda x: x.clip(0, 6),
    ("bounded_relu", 2): lambda x: x.clip(0, 2),
    ("lu_bounded_relu", 2, -1): lambda x: x.clip(-1, 2),
    ("leaky_relu",): lambda x: np.where(x > 0, x, 0.01 * x),
    ("leaky_relu", -2): lambda x: np.where(x > 0, x, -2 * x),
    ("sigmoid",): special.expit,
    ("tanh",): np.tanh,
    ("tanh", 2, 0.5): lambda x: 2 * np.tanh(x / 2),
    ("softplus",): lambda x: np.logaddexp(x, 0),
    ("elu",): lambda x: np.where(x > 0, x, np.expm1(x)),
    ("swish",): lambda x: x * special.expit(x),
    ("hard_swish",): lambda x: x * (x + 3).clip(0, 6) / 6,
    ("hard_sigmoid", 0.2): lambda x: (0.2 * x + 0.5).clip(0, 1),
    ("gelu",): lambda x: x * special.ndtr(x),
    ("gelu_tanh",): lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
    ("abs",): np.abs,
    ("square",): np.square,
    ("sqrt",): np.sqrt,
}


@on_every_target
def test_activations(target, wide):
    x = np.array([*np.linspace(-9, 9, 99), -1e4, 1e4, -100, 100, np.nan, np.inf], "float32")
    cases = [
        case(acl.activation, x, kind=kind, gives=f(real(x)).astype("float32"))
        for kind, f in ACTIVATIONS.items()
    ]
    check(share(cases, target, wide), target)


def test_quantized_results_are_the_nearest_step_and_the_same_everywhere(wide):
    a, b = quantized((7, 37)), quantized(37, "uint8", 0.021, 100)
    every, short = acl.Quantized(np.arange(256).astype("int8"), 0.04, -9), quantized(99, "int16", 2**-12, 0)
    x, y, out = real(a), real(b), {"out_scale": 0.07, "out_zero_point": -5}
    kinds = list(ACTIVATIONS)[:-1] if wide else [("relu6",), ("sigmoid",), ("gelu",)]
    cases = [case(acl.activation, every, kind=kind, gives=ACTIVATIONS[kind](real(every))) for kind in kinds]
    cases += [
        case(acl.add, a, b, gives=x + y, within=0.55),
        case(acl.subtract, a, b, activation="relu", gives=np.maximum(x - y, 0), within=0.55, **out),
        case(acl.add, a, b, gives=x + y, out_scale=1e-4),
        case(acl.multiply, a, b, gives=x * y, **out),
        case(acl.multiply, short, short, gives=real(short) ** 2, out_dtype="int32", out_scale=2.0**-24),
        case(acl.maximum, a, b, gives=np.maximum(x, y)),
        case(acl.prelu, a, b, gives=np.where(x > 0, x, x * y), **out),
        case(acl.tanh, short, gives=np.tanh(real(short))),
        case(acl.negative, every, out_scale=1e-44, gives=-real(every)),
        case(acl.greater, a, b, gives=x > y),
        case(lambda *xs: acl.concatenate(xs, axis=1), a, quantized((7, 5), scale=0.1),
             gives=np.hstack([x, real(quantized((7, 5), scale=0.1))])),
    ]  # fmt: skip
    results = check(cases)
    for target in TARGETS[1:] + ["x86-64"] * (wide and acl.targets.load("host").cpu.arch == "x86_64"):
        for each, ours, theirs in zip(cases, results, run(cases, target), strict=True):
            assert np.array_equal(getattr(ours, "values", ours), getattr(theirs, "values", theirs)), str(each)


def test_default_scales_lose_nothing_to_saturation():
    a = acl.Quantized(np.array([-128, 0, 127], "int8"), 0.1, -20)
    for result, expected in ((acl.add(a, a), 2 * real(a)), (acl.multiply(a, a), real(a) ** 2)):
        np.testing.assert_allclose(real(result), expected, atol=result.scale)
    assert (acl.sigmoid(a).scale, acl.sigmoid(a).zero_point) == (1 / 256, -128)
    assert acl.relu(a).spec == a.spec


@on_every_target
def test_casts(target, wide):
    floats = np.array([300, -300, 127, -128, 2.7, -2.7, 3e9, -3e9, 1e20, -1e20, np.nan, 0], "float32")
    cases = []
    for dtype in ("int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        expected = np.array([min(max(int(x), low), high) for x in np.nan_to_num(floats)], dtype)
        cases.append(case(acl.cast, floats, dtype=dtype, gives=expected))
        cases.append(
            case(
                acl.cast,
                edges(dtype),
                dtype="uint16",
                gives=edges(dtype).astype(object).clip(0, 65535).astype("uint16"),
            )
        )
    for dtype in ("uint8", "int32"):
        wrapped = floats[:8].astype("int64").astype(dtype)
        cases.append(case(acl.cast, floats[:8], dtype=dtype, saturate=False, gives=wrapped))
    short, byte = edges("int16"), edges("uint8")
    cases += [
        case(acl.cast, floats, dtype=to, gives=floats.astype(to), within=0)
        for to in ("float16", "bfloat16", "bool")
    ]
    cases += [
        case(acl.cast, short, dtype="int8", saturate=False, gives=short.astype("int8")),
        case(acl.cast, short, dtype="uint8", shift=3, gives=(short >> 3).clip(0, 255).astype("uint8")),
        case(acl.cast, byte, dtype="int16", shift=7, gives=byte.astype("int16") << 7),
        *(
            case(acl.cast, edges(dtype), dtype="float32", gives=edges(dtype).astype("float32"), within=0)
            for dtype in ("int8", "uint8", "int16", "uint16")
        ),
        case(acl.cast, byte > 1, dtype="float16", gives=(byte > 1).astype("float16")),
        case(acl.cast, edges("uint32"), dtype="float32", gives=edges("uint32").astype("float32"), within=0),
        case(acl.range, start=200, stop=3, step=-7, dtype="uint8", gives=np.arange(200, 3, -7).astype("uint8")),
        case(acl.arange, start=-1, stop=1.05, step=0.1, gives=np.arange(-1, 1.05, 0.1).astype("float32")),
        case(acl.arange, start=0, gives=np.arange(0, dtype="int32")),
    ]
    check(share(cases, target, wide), target)


def test_a_saturating_cast_does_not_wrap():
    assert acl.cast(np.array([300, -300, 127, -128], "float32"), "int8").tolist() == [127, -128, 127, -128]


ULPS = {
    "exp": 1.5,
    "log": 1.5,
    "tanh": 3,
    "sigmoid": 3,
    "erf": 6,
    "sin": 3,
    "cos": 3,
}  # as docs/operators.md says


@on_every_target
def test_functions_keep_their_stated_error(target, wide):
    count = 2_000_000 if wide else 20_000
    x = np.concatenate([random(count, "uint32").view("float32"), random(count) * 2, random(count, seed=1) * 40])
    base, exponent = np.abs(x), np.resize(random(count, seed=2) * 5, x.shape)
    references = {"sigmoid": special.expit, "erf": special.erf}
    cases = [
        case(getattr(acl, name), x, gives=(references.get(name) or getattr(np, name))(real(x))) for name in ULPS
    ]
    cases.append(case(acl.power, base, exponent, gives=real(base) ** real(exponent)))
    for each, result in zip(cases, run(cases, target), strict=True):
        name, rounded = each.fn.__name__, each.expected.astype("float32")
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(result[~finite], rounded[~finite], name)
        unit = np.maximum(np.spacing(np.abs(rounded)), 2.0**-126)  # GPUs may flush subnormal numbers
        if name in ("sin", "cos"):
            unit = np.where(np.abs(x) < 2**17, unit, 2.0**-23)
        normal = finite & (np.abs(x) >= 2.0**-126)
        assert (np.abs(result - each.expected) / unit)[normal].max() <= ULPS.get(name, 2), name


def test_a_chain_is_one_kernel():
    def chain(x, y):
        return acl.cast(acl.multiply(acl.relu(acl.add(x, y)), acl.sigmoid(y)), "float16")

    x, y = random((9, 33)), random((9, 33), seed=1)
    program = acl.build(chain, acl.Spec(x.shape), acl.Spec(y.shape))
    assert len(program.reports) == 1
    np.testing.assert_allclose(program(x, y), np.maximum(x + y, 0) * special.expit(y), 1e-3, 1e-6)


F, I = acl.Spec((2, 3)), acl.Spec((2, 3), "int32")


@pytest.mark.parametrize(
    "fn, args, options, message",
    [
        (acl.add, (F, acl.Spec(2)), {}, "do not broadcast"),
        (acl.add, (F, F), {"out_scale": 0.1}, "out_scale is for quantized"),
        (acl.add, (I, I), {"out_dtype": "int8"}, "cannot hold"),
        (acl.add, (I, I), {"activation": "tanh"}, "not a clamp"),
        (acl.multiply, (I, I), {"scale": 0.3}, "scale=0.3"),
        (acl.power, (I, I), {}, "must be a float"),
        (acl.bitwise_and, (F, I), {}, "plain integers"),
        (acl.activation, (F, "rellu"), {}, "kind='rellu' is not one of"),
        (acl.activation, (F, "relu", 2), {}, "takes 0 parameters"),
        (acl.clip, (F, 2, 1), {}, "lower bound"),
        (acl.cast, (F, "int8"), {"shift": 1}, "for integers"),
        (acl.range, (0, 5, 0), {}, "step=0"),
        (acl.range, (0, 300), {"dtype": "uint8"}, "do not fit"),
        (acl.concatenate, ([F, acl.Spec((3, 2))],), {}, "only axis 0"),
        (acl.concatenate, ([F, F],), {"axis": 2}, "axis=2"),
    ],
)
def test_bad_arguments_are_named(fn, args, options, message):
    with pytest.raises(acl.Error, match=message):
        acl.validate(fn, *args, **options)
