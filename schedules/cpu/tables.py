"""Look up a vector of bytes in a table, with NEON's tbl."""

from typing import TYPE_CHECKING

from tvm import tirx

from acl_tvm.graph.primitives import Expr, lanes_of
from acl_tvm.graph.tensor import Tensor

if TYPE_CHECKING:
    from acl_tvm.schedules.cpu.nest import CpuNest

QUARTER = 64  # the bytes of the four registers that one tbl reads


def look_up(nest: "CpuNest", table: Tensor, indices: Expr) -> Expr | None:
    """Return table[indices] if it has 256 bytes, which then stay in registers. Spare lanes are harmless."""
    lanes = lanes_of(indices)
    if nest.cpu.arch != "aarch64" or table.shape != (256,) or table.spec.nbytes != 256 or lanes < 8:
        return None
    width, dtype = min(lanes, 16), "uint8" if table.dtype == "bool" else table.dtype
    registers = [nest.load(table, start, 16, 16) for start in range(0, 256, 16)]
    found, places = [], nest.cast(indices, "uint8")
    for first in range(0, lanes, width):
        place = nest.shuffle([places], range(first, first + width))
        value: list[Expr] = []
        for start in range(0, 256, QUARTER):  # tbx keeps the lanes whose index is out of its range
            within = nest.operate(tirx.BitwiseXor, place, nest.fill(start, "uint8", width))
            name, quarter = "tbx4" if value else "tbl4", registers[start // 16 :][:4]
            value = [nest.intrinsic(f"llvm.aarch64.neon.{name}", f"{dtype}x{width}", *value, *quarter, within)]
        found += value
    return nest.concatenate(found)
