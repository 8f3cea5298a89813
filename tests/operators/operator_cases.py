"""Run many operator calls as one program, and compare each with what a reference gave."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pytest

import acl_tvm as acl
from acl_tvm.spec import spec_of

TARGETS = ["host", "rpi5", "mali-g610"]
on_every_target = pytest.mark.parametrize("target", TARGETS)
ROUNDING = {"float32": 2e-6, "float16": 2e-3, "bfloat16": 1.6e-2}


class Case(NamedTuple):
    fn: Callable[..., Any]
    inputs: tuple[Any, ...]
    options: dict[str, Any]
    expected: Any  # an array of the result's type; for a quantized result, of the real values
    tolerance: float | None = None  # relative and absolute; for a quantized result, in steps

    def __str__(self):
        return f"{self.fn.__name__}({', '.join(str(spec_of(x)) for x in self.inputs)}, {self.options})"


def case(fn, *inputs, gives, within=None, **options):
    return Case(fn, inputs, options, gives, within)


def random(shape, dtype="float32", seed=0):
    """Floats are normal, and integers cover their whole range."""
    rng = np.random.default_rng([seed, *np.atleast_1d(shape).astype(int)])
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    if "float" in dtype:
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def quantized(shape, dtype="int8", scale=0.05, zero_point=3, seed=0):
    return acl.Quantized(random(shape, dtype, seed), scale, zero_point)


def real(x):
    if isinstance(x, acl.Quantized):
        return (x.values.astype("float64") - x.zero_point) * x.scale
    return x.astype("float64")


def run(cases, target="host", **settings):
    """Return each case's result. Stray reads and writes raise an error."""

    def every(*operands):
        return [each.fn(*own, **each.options) for each, own in zip(cases, operands, strict=True)]

    specs = [[spec_of(x) for x in each.inputs] for each in cases]
    program = acl.build(every, *specs, target=target, **settings).on(guard=True)
    return program(*(x for each in cases for x in each.inputs))


def check(cases, target="host", **settings):
    assert cases
    results = run(cases, target, **settings)
    for each, result in zip(cases, results, strict=True):
        expected = np.asarray(each.expected)
        assert result.shape == expected.shape, str(each)
        if isinstance(result, acl.Quantized):
            limits = np.iinfo(result.dtype)
            steps = np.clip(expected / result.scale + result.zero_point, limits.min, limits.max)
            np.testing.assert_allclose(result.values, steps, 0, each.tolerance or 0.51, err_msg=str(each))
            continue
        assert result.dtype == expected.dtype, str(each)
        if result.dtype.name in ROUNDING:
            tolerance = ROUNDING[result.dtype.name] if each.tolerance is None else each.tolerance
            np.testing.assert_allclose(real(result), real(expected), tolerance, tolerance, err_msg=str(each))
        else:
            np.testing.assert_array_equal(result, expected, err_msg=str(each))
    return results


def share(cases, target, wide, every=3):
    """The host runs every case. Emulation is slower, so the others take turns, unless the run is wide."""
    return cases if wide or target == "host" else cases[TARGETS.index(target) :: every]
