"""Each instruction runs on its core's model, sits in the hot loop, and spills nothing there."""

import re

import pytest
from references import assert_close, draw, exact

import acl_tvm as acl
from acl_tvm.spec import spec_of


def hot_loop(assembly, instruction):
    """Return the innermost loop that holds the instruction most often."""
    loops = re.findall(r"(?ms)^(\.LBB\w+):[^\n]*\n((?:(?!^\.LBB).)*?\t(?:b\.\w+|cbnz)\t[^\n]*\1)$", assembly)
    return max((body for _, body in loops), key=lambda body: len(re.findall(instruction, body)))


@pytest.mark.parametrize(
    ("target", "types", "settings", "instruction"),
    [
        ("cortex-a53", "float32", {}, r"fmla\tv"),
        ("neoverse-n1", "float32", {"schedule": "interleaved:rows=8,columns=12"}, r"fmla\tv"),
        ("cortex-a53", "int8", {}, r"smlal2?\t"),
        ("cortex-a72", "uint8", {}, r"[su]mlal2?\t"),
        ("cortex-a76", "int8", {}, r"sdot\tv"),
        ("cortex-a55", "uint8", {}, r"udot\tv"),
        ("neoverse-v1", "int8", {}, r"\tsmmla\t"),
        ("neoverse-v1", "uint8", {}, r"ummla\t"),
        ("neoverse-v2", "uint8 int8", {}, r"usmmla\t"),
        ("cortex-a76", "float16", {"fast_math": True}, r"fmla\tv\d+\.8h"),
        ("neoverse-v1", "bfloat16", {}, r"bfmmla\t"),
        ("neoverse-v1", "float32", {"fast_math": True}, r"bfmmla\t"),
        ("neoverse-v1", "float32", {"schedule": "hybrid:instruction=sve_fmla"}, r"fmla\tz"),
        ("neoverse-v2", "float32", {"schedule": "hybrid:instruction=sve_fmla"}, r"fmla\tz"),
        ("neoverse-v1", "int8", {"schedule": "hybrid:instruction=sve_sdot"}, r"sdot\tz"),
        ("cortex-a510", "uint8", {"schedule": "hybrid:instruction=sve_udot"}, r"udot\tz"),
    ],
)
def test_the_hot_loop(target, types, settings, instruction):
    a, b = draw((48, 256), types.split()[0]), draw((256, 96), types.split()[-1])
    program = acl.build(acl.gemm, spec_of(a), b, target=target, threads=1, **settings)
    loop = hot_loop(program.source(), instruction)
    assert len(re.findall(instruction, loop)) >= 16
    assert not re.search(r"\[sp|\t(dup|mov)\tv", loop), loop
    assert_close(program(a), exact(a) @ exact(b), 2e-2 if settings.get("fast_math") else None)


@pytest.mark.parametrize(
    ("target", "dtype", "instruction", "missing"),
    [
        ("rpi4", "int8", "sdot", "dotprod"),
        ("rpi5", "int8", "smmla", "i8mm"),
        ("rpi5", "float32", "sve_fmla", "sve"),
        ("rpi5", "float16", "fmla_half", "fast_math"),
    ],
)
def test_a_forced_instruction_says_what_is_missing(target, dtype, instruction, missing):
    spec = acl.Spec((8, 8), dtype)
    with pytest.raises(acl.Error, match=missing):
        acl.validate(acl.gemm, spec, spec, target=target, schedule=f"hybrid:instruction={instruction}")
