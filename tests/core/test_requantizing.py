"""Float multiply-adds that stand in for fixed-point requantization give its bits for every sum."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from references import assert_close, correlate, draw, exact, req, requantized, run

import acl_tvm as acl
from acl_tvm import Quantized, targets
from acl_tvm.spec import spec_of
from bench.model_files import OnnxWriter

HOST = targets.load("host").cpu
HAS_FMA = HOST.arch == "aarch64" or "fma" in HOST.features


def every_sum(depth, channels):
    """Return operands whose product counts through all whole numbers up to 127 * 127 * (depth - 1)."""
    totals = np.arange(-127 * 127 * (depth - 1), 127 * 127 * (depth - 1) + 1)
    coarse, fine = np.divmod(totals, 127)
    a = np.column_stack([fine, (coarse[:, None] + np.arange(depth - 1)) // (depth - 1)]).astype("int8")
    b = np.int8([1] + [127] * (depth - 1))[:, None].repeat(channels, 1)
    return a, b, totals[:, None]


def multiply_adds(program):
    return [
        int(note.split()[2]) for report in program.reports for note in report.notes if "requantizes" in note
    ]


@pytest.mark.parametrize(
    ("target", "steps", "zero_point", "lines"),
    [("rpi5", (2, 300), -128, 1), ("graviton3", (5, 500), 9, 2), ("host", (300, 3000), -5, 2)],
)
def test_every_sum_gives_the_same_byte(target, steps, zero_point, lines):
    a, b, totals = every_sum(24 if target == "host" else 5, 32)
    multipliers = (1 / np.geomspace(*steps, 32)).astype("float32")
    bias = np.int32(np.geomspace(*steps, 32) * 99)
    bias *= zero_point == -128
    program = acl.build(
        lambda a: acl.output_stage(acl.gemm(a, b, bias), multiplier=multipliers, offset=zero_point),
        spec_of(a),
        target=target,
    )
    assert multiply_adds(program) == [lines] * (target != "host" or HAS_FMA)
    assert_close(program(a), requantized(totals + bias, multipliers, zero_point, -128, 127))


@settings(max_examples=12)
@given(
    seed=st.integers(0, 999),
    shifts=st.sampled_from([(0, 2), (0, 9), (6, 13), (0, 31), (-1, 8)]),
    round_numbers=st.booleans(),
    dtype=st.sampled_from(["int8", "uint8"]),
    offset=st.sampled_from([0, 3, 127]),
    bounds=st.sampled_from([None, (3, 100), (7, 8)]),
    largest_bias=st.sampled_from([1, 2**12, 2**30]),
)
def test_any_multipliers(seed, shifts, round_numbers, dtype, offset, bounds, largest_bias):
    a, b, totals = every_sum(3, 11)
    rng = np.random.default_rng(seed)
    q = rng.integers(4, 8, 11) << 28 if round_numbers else rng.integers(2**30, 2**31, 11)
    shift = rng.integers(*shifts, 11, endpoint=True)
    bias = rng.integers(-largest_bias, largest_bias, 11, "int32")
    options = {"multiplier": q, "shift": shift, "offset": offset, "dtype": dtype, "bounds": bounds}
    result = run(lambda a: acl.output_stage(acl.gemm(a, b, bias), **options), a)
    limits = bounds or (np.iinfo(dtype).min, np.iinfo(dtype).max)
    assert_close(result, np.clip(req(totals + bias, q, shift) + offset, *limits))


def test_sums_with_another_reader_keep_their_values():
    a, b = draw((9, 20), "int8"), draw((20, 16), "int8")

    def both(a):
        sums = acl.gemm(a, b)
        return acl.add(acl.cast(acl.output_stage(sums, multiplier=0.01), "int32"), sums)

    sums = exact(a) @ exact(b)
    assert_close(run(both, a, target="rpi5"), requantized(sums, 0.01, 0, -128, 127) + sums)


def test_a_bias_that_beta_drops_does_not_move_the_sums():
    a, b, totals = every_sum(2, 4)
    layer = {"b": Quantized(b, 1), "c": np.int32([9000] * 4), "beta": 0, "out_scale": 100}
    result = run(lambda a: acl.gemm(a, **layer), Quantized(a, 1), target="rpi5")
    assert_close(result, requantized(totals.repeat(4, 1), 0.01, 0, -128, 127))


@pytest.mark.parametrize("target", ["rpi3", "rpi5", "graviton3"])
def test_woven_windows(target):
    x, w = Quantized(draw((2, 11, 23, 3), "uint8"), 0.02, 120), Quantized(draw((10, 3, 3, 3), "int8"), 0.1, 2)
    window = {"stride": (2, 1), "padding": ((1, 2), (1, 0)), "dilation": (2, 1)}
    result = run(lambda x: acl.conv2d(x, w, out_scale=0.5, **window), x, target=target, schedule="woven")
    multiplier = np.float32(0.02) * np.float32(0.1) / np.float32(0.5)
    assert_close(result, requantized(correlate(x, w, **window), multiplier, 0, 0, 255))


@pytest.mark.parametrize("zero_point", [-128, -3, 6])
def test_every_sum_rounds_as_onnx_says(tmp_path, zero_point):
    (a, b, totals), writer = every_sum(5, 24), OnnxWriter()
    scales, one, zero = (1 / np.geomspace(2, 512, 24)).astype("float32"), np.float32(1), np.int8(0)
    operands = (
        writer.input("a", a.shape, "int8"),
        one,
        zero,
        b,
        scales,
        np.zeros(24, "int8"),
        one,
        np.int8(zero_point),
    )
    path = writer.save(tmp_path / "layer.onnx", writer.node("QLinearMatMul", *operands))
    program = acl.build(acl.from_onnx(path), target="rpi5")
    assert multiply_adds(program)
    assert_close(program(a), np.clip(np.rint(totals.astype("float32") * scales) + zero_point, -128, 127))
