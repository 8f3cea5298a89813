"""The GEMM micro-kernel: a tile of sums that stays in registers while K goes by."""

from collections.abc import Callable, Iterator

import numpy as np
from tvm import tirx

from acl_tvm.graph.primitives import Expr
from acl_tvm.graph.tensor import Tensor
from acl_tvm.schedules.cpu.nest import CpuNest
from acl_tvm.schedules.cpu.operands import Lhs, Rhs, interleave
from acl_tvm.schedules.cpu.units import Unit
from acl_tvm.schedules.evaluation import Lanes


class Tile:
    def __init__(self, nest: CpuNest, unit: Unit, rows: int, columns: int) -> None:
        self.nest, self.unit, self.rows, self.columns = nest, unit, rows, columns
        zero = nest.fill(0, unit.sums, unit.lanes)
        self.width = -(-columns // unit.lanes) * unit.rows  # registers across
        self.sums = [[nest.register(zero) for _ in range(self.width)] for _ in range(0, rows, unit.rows)]

    def start(self, bias: Callable[[Expr, Lanes], Expr]) -> None:
        """Start every row from one value for each column."""
        nest, unit = self.nest, self.unit
        for register in range(self.width):
            first = register // unit.rows * unit.lanes
            lanes = nest.lanes(min(unit.lanes, self.columns - first), unit.lanes)
            value = nest.cast(bias(first + lanes.index, lanes), unit.sums)
            if unit.rows == 2:
                value = nest.shuffle([value], [register % 2 * 2 + lane % 2 for lane in range(4)])
            for group in self.sums:
                group[register].set(value)

    def multiply(self, lhs: Lhs, rhs: Rhs, first: Expr, count: int) -> None:
        """Add the products for `count` values of k from `first` on, unrolled."""
        nest, unit = self.nest, self.unit
        cells = [(group, register) for group in range(len(self.sums)) for register in range(self.width)]
        if nest.cpu.arch == "aarch64":  # the lhs waits in registers and the rhs passes by; on x86, the reverse
            cells.sort(key=lambda cell: cell[1])
        for k, row_operand in zip(range(0, count, unit.depth), lhs(first, count), strict=True):
            left: dict[int, tuple[Expr, int]] = {}
            right: dict[int, Expr] = {}
            for group, register in cells:
                if group not in left:
                    left[group] = row_operand(group)
                if register not in right:
                    right[register] = rhs(first + k, min(unit.depth, count - k), register)
                sums = self.sums[group][register]
                sums.set(unit.multiply(nest, sums.get(), right[register], *left[group]))

    def save(self, scratch: Tensor, slot: Expr) -> None:
        """Put the sums aside between blocks of K, as they are."""
        lanes = self.nest.lanes(self.unit.lanes)
        for position, register in enumerate(register for group in self.sums for register in group):
            self.nest.write(scratch, (slot, position * lanes.count + lanes.index), register.get(), lanes)

    def restore(self, scratch: Tensor, slot: Expr) -> None:
        lanes = self.nest.lanes(self.unit.lanes)
        for position, register in enumerate(register for group in self.sums for register in group):
            register.set(self.nest.read(scratch, (slot, position * lanes.count + lanes.index), lanes))

    def results(
        self, dtype: str, row_term: Callable[[int], Expr] | None = None
    ) -> Iterator[tuple[int, Expr, Expr, Lanes]]:
        """Yield (row, column, sums, lanes), in vectors that fill a register once narrowed to `dtype`."""
        nest, unit = self.nest, self.unit
        joined = max(1, unit.vector_bytes // np.dtype(dtype).itemsize // unit.lanes)
        for row in range(self.rows):
            vectors = [register.get() for register in self.sums[row // unit.rows]]
            if unit.rows == 2:
                vectors = [
                    interleave(nest, vectors[at : at + 2], 2)[row % 2] for at in range(0, len(vectors), 2)
                ]
            for at in range(0, len(vectors), joined):
                lanes = nest.lanes(min(joined * unit.lanes, self.columns - at * unit.lanes))
                value = nest.concatenate(vectors[at : at + joined], lanes.count)
                if unit.sums == "float16":
                    value = nest.cast(value, "float32")
                if row_term is not None:
                    value = nest.operate(tirx.Add, value, nest.broadcast(row_term(row), lanes.count))
                yield row, at * unit.lanes + lanes.index, value, lanes
