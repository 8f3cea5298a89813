"""8-bit products and the steps around them give ACL's bits on every target."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from references import TARGETS, assert_close, draw, exact, req, requantized, run

import acl_tvm as acl
from acl_tvm import Quantized


@pytest.mark.parametrize("target", TARGETS)
def test_known_faults_of_other_libraries(target):
    def cases(a, b, p, q, four, five, real):
        return (
            acl.gemm(a, b),
            acl.gemm(p, q, out_scale=1),
            acl.output_stage(four, multiplier=0.25),
            acl.output_stage(five, multiplier=0.25),
            acl.quantize(real, 1),
        )

    inputs = [Quantized(np.uint8([[130]]), 1, 128), Quantized(np.uint8([[131]]), 1, 128)]
    inputs += [Quantized(np.int8([[100, 100]]), 1), Quantized(np.int8([[3], [3]]), 1)]
    inputs += [np.int32([1, 5, 1, 5]), np.int32([1, 5, 1, 5, 5]), np.float32([0.5, 1.5, 2.5, 2.7, -2.7])]
    results = [getattr(x, "values", x).tolist() for x in run(cases, *inputs, target=target)]
    assert results == [[[6]], [[127]], [1, 2, 1, 2], [1, 2, 1, 2, 2], [0, 2, 2, 3, -3]]


@settings(max_examples=14)
@given(
    sizes=st.tuples(st.integers(1, 20), st.integers(2, 40), st.integers(1, 70)),
    types=st.tuples(*[st.sampled_from(["int8", "uint8"])] * 2),
    zeros=st.tuples(*[st.sampled_from([0, 5, 127])] * 3),
    activation=st.sampled_from([None, "relu", "relu6"]),
    target=st.sampled_from(["host", "rpi3", "rpi5", "graviton3", "mali-g610"]),
)
def test_any_requantized_layer(sizes, types, zeros, activation, target):
    (m, n, k), scales = sizes, np.geomspace(0.001, 0.02, sizes[1]).astype("float32")
    a = Quantized(draw((m, k), types[0]), 0.03, zeros[0])
    b = Quantized(draw((k, n), types[1]), scales, zeros[1], axis=1)
    bias = draw((n,), "int16").astype("int32")
    result = run(
        lambda a: acl.gemm(a, b, bias, activation=activation, out_scale=0.1, out_zero_point=zeros[2]),
        a,
        target=target,
    )
    low, high = np.iinfo(types[0]).min, np.iinfo(types[0]).max
    low, high = {None: (low, high), "relu": (zeros[2], high), "relu6": (zeros[2], min(high, zeros[2] + 60))}[
        activation
    ]
    multiplier = np.float32(0.03) * scales / np.float32(0.1)
    assert result.spec == acl.Spec((m, n), types[0], 0.1, zeros[2])
    assert_close(result, requantized(exact(a) @ exact(b) + bias, multiplier, zeros[2], low, high))


@pytest.mark.parametrize("target", TARGETS)
def test_the_three_output_stages(target):
    x = (draw((40, 19), "int32") >> np.arange(40)[:, None] % 28 + 2).astype("int32")
    bias = draw((19,), "int8").astype("int32")
    x[-1] = np.arange(-9, 10) * 256 + 128 - bias  # halves
    q, wide, near = np.linspace(2**30, 2**31 - 1, 19).astype("int32"), np.arange(-3, 16), np.arange(19) % 7 + 7
    total = exact(x) + bias

    def stages(x):
        return (
            acl.output_stage(x, bias, multiplier=q, shift=wide, offset=7),
            acl.output_stage(x, bias, multiplier=q, shift=near, offset=-128),
            acl.output_stage(x, bias, multiplier=2**30, shift=7, offset=200, dtype="uint8", bounds=(3, 250)),
            acl.output_stage(x, bias, multiplier=q, shift=near, dtype="int16"),
            acl.output_stage(x, bias, kind="integer", multiplier=3, shift=9, offset=-5),
            acl.output_stage(x, bias, kind="float", multiplier=1 / 256, offset=2),
        )

    real = (total.astype("float32") * np.float32(1 / 256) + np.float32(2)).astype("float64")
    expected = [
        np.clip(req(total, q, wide) + 7, -128, 127),
        np.clip(req(total, q, near) - 128, -128, 127),
        np.clip(req(total, 2**30, 7) + 200, 3, 250),
        np.clip(req(total, q, near), -32768, 32767),
        np.clip((total - 5) * 3 >> 9, -128, 127),
        np.clip(np.trunc(real + np.copysign(0.5, real)), -128, 127),
    ]
    for result, right in zip(run(stages, x, target=target), expected, strict=True):
        assert_close(result, right)


def test_gemmlowp_step_by_step_fuses_into_the_product():
    a, b, bias = draw((7, 20), "uint8"), draw((20, 18), "int8"), draw((18,), "int8").astype("int32")
    rows, columns = a.sum(1, "int32"), b.sum(0, "int32")

    def lowp(a):
        sums = acl.offset_contribution(
            acl.gemm(a, b), columns, rows, bias, depth=20, lhs_zero_point=130, rhs_zero_point=-3
        )
        return acl.output_stage(sums, multiplier=0.002, offset=4)

    program = acl.build(lowp, acl.Spec(a.shape, "uint8"))
    assert [report.label for report in program.reports] == ["gemm + offset_contribution + output_stage"]
    assert_close(program(a), requantized((exact(a) - 130) @ (exact(b) + 3) + bias, 0.002, 4, -128, 127))


@pytest.mark.parametrize("target", TARGETS)
def test_quantize_and_dequantize(target):
    x, scales = draw((3, 37)) * 40, np.float32([0.1, 0.3, 0.7])
    x[0, :5] = np.nan, np.inf, -np.inf, 3e9, -3e9

    def both(x):
        return acl.quantize(x, 0.3, 100, "uint8"), acl.dequantize(acl.quantize(x, scales, axis=0))

    steps, real = run(both, x, target=target)
    assert_close(steps, np.clip(np.rint(np.nan_to_num(x / np.float32(0.3))) + 100, 0, 255))
    np.testing.assert_array_equal(
        real, np.clip(np.rint(np.nan_to_num(x / scales[:, None])), -128, 127) * scales[:, None]
    )


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        *(
            (lambda scale=scale: Quantized(np.int8([1]), scale), "scale")
            for scale in (0, -1, np.inf, np.nan, 1e-60)
        ),
        (lambda: Quantized(np.int8([1]), 1, 128), "zero_point=128"),
        (lambda: Quantized(np.float32([1]), 1), "float32"),
        (lambda: Quantized(np.int8([1, 2, 3]), [1, 2], axis=0), "2 entries"),
        (lambda: acl.quantize(np.float32([1]), 1, -1, "uint8"), "zero_point=-1"),
        (lambda: acl.dequantize(np.int8([1])), "no scale"),
        (lambda: acl.gemm(np.ones((1, 33100), "uint8"), np.ones((33100, 1), "uint8")), "overflow int32"),
        (lambda: acl.gemm(np.int8([[1]]), np.int8([[1]]), np.int32([1]), out_scale=1), "scales"),
        (lambda: acl.gemm(np.int8([[1]]), np.int8([[1]]), alpha=2), "alpha"),
        (lambda: acl.gemm(np.int8([[1]]), np.float32([[1]])), "b is float32"),
        (lambda: acl.gemm(np.float32([[1]]), np.float32([[1]]), out_scale=1), "out_scale"),
        (lambda: acl.gemm(np.int8([[1, 1]]), Quantized(np.ones((2, 2), "int8"), [1, 2], axis=0)), "axis 0"),
        (lambda: acl.output_stage(np.int32([1]), multiplier=-1), "multiplier"),
    ],
)
def test_bad_quantization_is_named(call, cause):
    with pytest.raises(acl.Error, match=cause):
        call()


def test_rounding_on_a_core_with_no_instruction_for_it():
    x = np.float32([-2.5, -1.5, -0.3, 0.5, 1.5, 2.7, 3e9, -8388607.5, np.inf])
    floor, ceil, nearest = run(lambda x: (acl.floor(x), acl.ceil(x), acl.quantize(x, 1)), x, target="x86-64")
    np.testing.assert_array_equal([floor, ceil], [np.floor(x), np.ceil(x)])
    assert_close(nearest, np.clip(np.rint(x), -128, 127))


@pytest.mark.parametrize("multiplier", [0.49, 0.51, 3.0])
def test_sums_at_their_extremes_saturate(multiplier):
    a = Quantized(np.int8([[127, 127], [-128, -128]]), 1, -128)
    b = Quantized(np.int8([[127, -128], [127, -128]]), 1)
    result = run(lambda a: acl.gemm(a, b, np.int32([0, 5]), out_scale=1 / multiplier), a, target="rpi5")
    assert_close(
        result, requantized(exact(a) @ exact(b) + [0, 5], 1 / np.float32(1 / multiplier), 0, -128, 127)
    )
