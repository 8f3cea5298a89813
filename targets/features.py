"""The CPU features that a target may have."""

from collections.abc import Collection

# For each architecture, LLVM's name and the one in /proc/cpuinfo. Every CPU has the first.
FEATURES = {
    "aarch64": {
        "neon": "asimd",
        "dotprod": "asimddp",
        "fullfp16": "asimdhp",
        "fp16fml": "asimdfhm",
        "i8mm": "i8mm",
        "bf16": "bf16",
        "sve": "sve",
        "sve2": "sve2",
    },
    "x86_64": {
        "sse2": "sse2",
        "ssse3": "ssse3",
        "sse4.1": "sse4_1",
        "sse4.2": "sse4_2",
        "avx": "avx",
        "avx2": "avx2",
        "fma": "fma",
        "f16c": "f16c",
        "avxvnni": "avx_vnni",
        "avx512f": "avx512f",
        "avx512bw": "avx512bw",
        "avx512dq": "avx512dq",
        "avx512vl": "avx512vl",
        "avx512vnni": "avx512_vnni",
    },
}


def qemu_cpu(arch: str, features: Collection[str], sve_bytes: int) -> str:
    """Return the smallest CPU model of qemu 7.2 and later that has these features."""
    if arch == "x86_64":
        return "qemu64" if set(features) <= {"sse2"} else "max"
    if set(features) <= {"neon"}:
        return "cortex-a53"
    if set(features) <= {"neon", "dotprod", "fullfp16"}:
        return "cortex-a76"
    return f"max,sme=off,sve{8 * sve_bytes}=on" if sve_bytes else "max,sme=off,sve=off"
