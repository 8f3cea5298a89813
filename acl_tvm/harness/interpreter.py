"""Evaluates TE definitions with NumPy, as a reference that shares nothing with schedules or code generation."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from tvm import ir, tirx

from acl_tvm.graph.patterns import Product
from acl_tvm.graph.primitives import PORTABLE, Expr, dtype_of, storage
from acl_tvm.graph.tensor import Tensor, loaded
from acl_tvm.harness.serial import SERIAL
from acl_tvm.spec import FLOATS, Array

_CHUNK = 1 << 22  # terms of a reduction held at once


def _divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_BINARY: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Mod": np.fmod,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "Min": np.minimum,
    "Max": np.maximum,
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "LShift": np.left_shift,
    "RShift": np.right_shift,
}
_CALLS: dict[str, Callable[..., Any]] = {
    "if_then_else": np.where,
    "isnan": np.isnan,
    "fabs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "nearbyint": np.rint,
    "clz": lambda x: 8 * x.itemsize - np.frexp(x.view(f"u{x.itemsize}"))[1],
    "fma": lambda a, b, c: a.astype("float64") * b + c,
    "large_uint_imm": lambda low, high: int(low) + (int(high) << 32),
}

Scope = dict[Expr, Any]  # values by the address of a TE node
# Given a float sum's stage, its total and the total of its terms' magnitudes, returns the value to go on with.
Rounding = Callable[[Tensor, Array, Array], Array]


class Interpreter:
    """Holds the values of tensors in their storage types. Float sums are taken in float64, then `rounding`."""

    def __init__(self, values: Mapping[Tensor, Array], rounding: Rounding) -> None:
        self.values, self._rounding = dict(values), rounding
        self.fused = False  # whether a step was rounded once that some machines round twice

    def compute(self, tensor: Tensor) -> None:
        """Find the value of a tensor whose inputs have theirs."""
        dtype = storage(tensor.dtype)
        with np.errstate(all="ignore"):
            if tensor.data is not None:
                value = tensor.data.view(dtype)
            elif not tensor.size:
                value = np.zeros(tensor.shape)
            elif tensor.viewed is not None:
                value = self.whole(tensor.viewed).reshape(tensor.shape)
            elif type(tensor.pattern) in SERIAL:
                value = SERIAL[type(tensor.pattern)](self, tensor, tensor.pattern)
            elif isinstance(tensor.pattern, Product):
                value = self._product(tensor, tensor.pattern)
            elif tensor.reduction is not None:
                value = self._reduce(tensor)
            else:
                value = self.at(tensor, _grid(tensor.shape))
            self.values[tensor] = np.broadcast_to(np.asarray(value).astype(dtype, copy=False), tensor.shape)

    def whole(self, tensor: Tensor) -> Array:
        if tensor not in self.values:
            self.compute(tensor)
        return self.values[tensor]

    def at(self, stage: Tensor, indices: Sequence[Any]) -> Array:
        """Evaluate a stage that is no reduction at some indices, which broadcast together."""
        return self._evaluate(stage.body, _scope(stage.axes, [np.asarray(index, "int32") for index in indices]))

    def _product(self, stage: Tensor, product: Product) -> Array:
        """One matrix product in place of its terms, which are too many. float64 holds any int32 sum exactly."""
        lhs, rhs = (
            self.whole(x).view(x.dtype).astype("float64") - x.spec.zero_point
            for x in (product.lhs, product.rhs)
        )
        bias = 0 if product.bias is None else self.whole(product.bias)[:, None]
        if stage.dtype not in FLOATS:
            return (lhs @ rhs + bias).astype("int64")
        return self._rounding(stage, lhs @ rhs + bias, abs(lhs) @ abs(rhs) + abs(bias))

    def _reduce(self, stage: Tensor) -> Array:
        body, (first, *rest) = stage.body, stage.reduction or (1,)
        combiner, axes = body.combiner, _grid(stage.shape)
        totals = [self._evaluate(x, _scope(stage.axes, axes)) for x in body.init or combiner.identity_element]
        operands = {x.__chandle__() for x in (*combiner.lhs, *combiner.rhs)}
        result = combiner.result[0]
        simple = isinstance(result, tirx.Add | tirx.Min | tirx.Max) and operands == set(
            _scope([result.a, result.b], "ab")
        )
        summing = simple and isinstance(result, tirx.Add) and stage.dtype in FLOATS
        magnitude = abs(totals[0]) if summing else 0
        step = max(_CHUNK // max(stage.size * math.prod(rest), 1), 1)
        for start in range(0, first, step):
            shape = (min(step, first - start), *rest, *stage.shape)
            at = _grid(shape)
            at[0] += start
            scope = _scope([*(axis.var for axis in body.axis), *stage.axes], at)
            terms = [
                np.broadcast_to(self._evaluate(x, scope), shape).reshape(-1, *stage.shape) for x in body.source
            ]
            if summing:
                totals, magnitude = [totals[0] + terms[0].sum(0, "float64")], magnitude + abs(terms[0]).sum(0)
            elif simple:
                combine: Any = _BINARY[type(result).__name__]
                totals = [combine.reduce([np.broadcast_to(totals[0], stage.shape), *terms[0]])]
            else:
                for term in zip(*terms, strict=True):
                    scope = _scope([*combiner.lhs, *combiner.rhs], [*totals, *term])
                    totals = [self._evaluate(x, scope) for x in combiner.result]
        return self._rounding(stage, totals[0], np.asarray(magnitude)) if summing else totals[body.value_index]

    def _evaluate(self, expr: Expr, scope: Scope) -> Array:
        if (address := expr.__chandle__()) not in scope:
            scope[address] = np.asarray(self._node(expr, scope)).astype(dtype_of(expr), copy=False)
        return np.asarray(scope[address])

    def _node(self, expr: Expr, scope: Scope) -> Any:
        if isinstance(expr, ir.Constant):
            return expr.value
        if isinstance(expr, ir.Call):
            return self._call(expr, scope)
        if isinstance(expr, tirx.Let):
            scope[expr.var.__chandle__()] = self._evaluate(expr.value, scope)
            return self._evaluate(expr.body, scope)
        if isinstance(expr, tirx.Cast):
            return self._evaluate(expr.value, scope)
        if isinstance(expr, tirx.Select):
            return np.where(
                *(self._evaluate(x, scope) for x in (expr.condition, expr.true_value, expr.false_value))
            )
        if isinstance(expr, tirx.Not | tirx.BitwiseNot):
            return ~self._evaluate(expr.a, scope)
        return _BINARY[type(expr).__name__](self._evaluate(expr.a, scope), self._evaluate(expr.b, scope))

    def _call(self, call: Expr, scope: Scope) -> Any:
        if read := loaded(call):
            if not read.tensor.size:
                return 0
            # Both arms of a choice are evaluated, and the one not taken may read out of bounds.
            tensor, pairs = read.tensor, zip(read.indices, read.tensor.shape, strict=True)
            indices = tuple(self._evaluate(index, scope).clip(0, extent - 1) for index, extent in pairs)
            if tensor in self.values or tensor.definition is None or tensor.reduction is not None:
                return self.whole(tensor)[indices]
            return self.at(tensor, indices)  # a pattern's inner stage, which may be too large to hold
        name, arguments = call.op.name.partition(".")[2], list(call.args)
        if name == "call_pure_extern":
            name = arguments.pop(0).value
        operands = [self._evaluate(argument, scope) for argument in arguments]
        self.fused |= name == "fma"
        if name == "reinterpret":
            return operands[0].view(dtype_of(call))
        if name in _CALLS:
            return _CALLS[name](*operands)
        variables = [tirx.Var("operand", dtype_of(argument)) for argument in arguments]
        return self._evaluate(PORTABLE[name](*variables), _scope(variables, operands))


def _grid(shape: Sequence[int]) -> list[Array]:
    return list(np.indices(shape, "int32", sparse=True))


def _scope(variables: Sequence[Expr], values: Sequence[Any]) -> Scope:
    return {variable.__chandle__(): value for variable, value in zip(variables, values, strict=True)}
