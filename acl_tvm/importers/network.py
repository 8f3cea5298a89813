"""What every imported model is: its inputs and their dimensions, and a function that traces its nodes."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

import acl_tvm as acl
from acl_tvm.errors import Error
from acl_tvm.importers import values
from acl_tvm.importers.nodes import Key, Node
from acl_tvm.importers.values import Operand, Value
from acl_tvm.spec import Spec, as_array, spec_of

KEPT_PROGRAMS = 8
# What a converter trips over when a file's node breaks its format's rules.
MALFORMED = (ArithmeticError, AttributeError, LookupError, MemoryError, RuntimeError, TypeError, ValueError)


@dataclass(frozen=True)
class Input:
    key: Key
    name: str
    kind: Spec  # its type and quantization
    dimensions: (
        tuple[int | str | None, ...] | None
    )  # each fixed, symbolic or open; None if even the rank is open
    default: tuple[int, ...] | None = None

    def __str__(self) -> str:
        extents = ("?" if extent is None else str(extent) for extent in self.dimensions or ())
        return f"{self.name!r} {self.kind.dtype}[{'...' if self.dimensions is None else ', '.join(extents)}]"


class Network(ABC):
    """A model. Give it to `build`, or call it with an array for each input to run it on this machine."""

    inputs: list[Input]
    outputs: list[Key]
    output_names: list[str]
    nodes: list[Node]  # each after those that it reads

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise Error(f"path is a {type(path).__name__}, but must be the path of a model's file")
        self.path, self._digest = Path(path).expanduser(), hashlib.sha256()
        self.__name__ = self.path.name
        try:
            content = self.path.read_bytes()
        except (OSError, ValueError) as error:
            raise Error(f"cannot read the model {str(path)!r}: {getattr(error, 'strerror', error)}") from None
        if not content:
            raise Error(f"{self.path} is empty")
        if content.startswith(b"version https://git-lfs"):
            raise Error(f"{self.path} is a Git LFS pointer, not the model itself; run `git lfs pull`")
        self._digest.update(content)
        self._read(content)
        if not self.outputs:
            raise Error(f"{self.path} has no outputs")
        self._program: Callable[..., Any] = lru_cache(KEPT_PROGRAMS)(lambda *specs: acl.build(self, *specs))

    @abstractmethod
    def _read(self, content: bytes) -> None:
        """Set the inputs, the outputs and the nodes."""

    @abstractmethod
    def _constants(self) -> dict[Key, Operand]: ...

    @abstractmethod
    def _unsupported(self) -> list[Node]:
        """Return the nodes of kinds that cannot be converted, whatever the shapes."""

    @abstractmethod
    def _convert(self, node: Node, operands: Sequence[Any]) -> Sequence[Operand]: ...

    @abstractmethod
    def _result(self, value: Operand) -> Any:
        """Return an output as the caller gets it."""

    @property
    def fingerprint(self) -> str:
        """A digest of the file and its external weights, under which `build` keeps programs."""
        return self._digest.hexdigest()

    @property
    def input_names(self) -> list[str]:
        return [each.name for each in self.inputs]

    @property
    def specs(self) -> list[Spec]:
        """The inputs of a model whose shapes are static."""
        return self.specs_for({})

    def specs_for(self, shapes: Mapping[str, int | Sequence[int]]) -> list[Spec]:
        """Return the inputs, given the extents of symbolic dimensions or the shapes of inputs, by name."""
        symbols = {extent: 0 for each in self.inputs for extent in each.dimensions or () if type(extent) is str}
        for name in shapes.keys() - {*symbols, *self.input_names}:
            known = ", ".join(map(repr, [*symbols, *self.input_names]))
            raise Error(f"{self.__name__} has no dimension or input named {name!r}; it has {known}")
        extents: dict[str, Any] = {name: shapes[name] for name in symbols if name in shapes}
        for name, extent in extents.items():
            if not isinstance(extent, int | np.integer):
                raise Error(f"the dimension {name!r} must be one whole number, not {extent!r}")
        given = {each: Spec(shapes[each.name]).shape for each in self.inputs if each.name in shapes}
        for each, shape in given.items():
            self._check_shape(each, shape)
            named = zip(each.dimensions or (), shape, strict=False)
            extents = {symbol: extent for symbol, extent in named if isinstance(symbol, str)} | extents
        specs, missing = [], []
        for each in self.inputs:
            known_shape = given.get(each, each.default)
            wanted = (None,) if each.dimensions is None else each.dimensions
            found = [extents.get(extent) if isinstance(extent, str) else extent for extent in wanted]
            if known_shape is None and None in found:
                missing.append(each)
            else:
                specs.append(each.kind.reshaped(tuple(found) if known_shape is None else known_shape))  # type: ignore[arg-type]
        if missing:
            names = [name for name in symbols if name not in extents]
            options = [f"{name}=1" for name in names] or [f"{missing[0].name}=1x..."]
            raise Error(
                f"{self.__name__} leaves {' and '.join(map(repr, names)) or 'dimensions'} open, in "
                f"{', '.join(map(str, missing))}; give build a Spec for each input, or pass "
                + " ".join(f"--shape {option}" for option in options)
            )
        return specs

    def checked(self) -> "Network":
        """Refuse a model with operators that we lack."""
        if unsupported := self._unsupported():
            if all(each.default or _static(each.dimensions) for each in self.inputs):
                acl.validate(self)  # which also finds the options that we lack
            raise self._refusal(dict.fromkeys(unsupported, ""))
        return self

    def __call__(self, *inputs: Any) -> Any:
        from acl_tvm.graph.tracing import TRACING

        if len(inputs) != len(self.inputs):
            listed = ", ".join(map(str, self.inputs))
            raise Error(f"{self.__name__} takes {len(self.inputs)} inputs ({listed}), not {len(inputs)}")
        inputs = tuple(
            x if hasattr(x, "spec") else as_array(x, each.name, each.kind.dtype)
            for x, each in zip(inputs, self.inputs, strict=True)
        )
        if not TRACING.get():
            return self._program(*map(spec_of, inputs))(*inputs)
        known = {each.key: self._admit(each, x) for each, x in zip(self.inputs, inputs, strict=True)}
        known = self._constants() | known
        if failures := self._run(self.nodes, known, self.outputs, set(self._unsupported())):
            raise self._refusal(failures)
        for key in set(self.outputs) - known.keys():
            raise Error(f"{self.path} is damaged: nothing computes its output {key!r}")
        results = tuple(self._result(known[key]) for key in self.outputs)
        return results if len(results) > 1 else results[0]

    def _check_shape(self, each: Input, shape: Sequence[int]) -> None:
        if each.dimensions is None:
            return
        pairs = zip(each.dimensions, shape, strict=False)
        if len(shape) != len(each.dimensions) or any(type(want) is int and want != got for want, got in pairs):
            raise Error(f"{self.__name__} takes the input {each}, not one of shape {tuple(shape)}")

    def _admit(self, each: Input, x: Any) -> Operand:
        spec = spec_of(x) if isinstance(x, np.ndarray) else x.spec
        self._check_shape(each, spec.shape)
        wanted = each.kind.reshaped(spec.shape)
        if spec.dtype != wanted.dtype or (spec.quantized and wanted.quantized and spec != wanted):
            raise Error(f"{self.__name__} takes {wanted} for its input {each.name!r}, not {spec}")
        if isinstance(x, np.ndarray) and x.dtype == "int64" and x.ndim < 2:
            return x  # it may be a shape
        return Value(values.labelled(x, wanted))

    def _run(
        self, nodes: Sequence[Node], known: dict[Key, Any], outputs: Sequence[Key], unsupported: set[Node]
    ) -> dict[Node, str]:
        """Add each node's results to `known`. Return why nodes failed; those that read them are passed over."""
        readers = Counter([*outputs, *(key for node in nodes for key in node.inputs)])
        made, failures = {key for node in nodes for key in node.outputs}, dict.fromkeys(unsupported, "")
        for node in nodes:
            if absent := [key for key in node.inputs if key is not None and key not in known]:
                if not made.issuperset(absent):
                    failures[node] = f"nothing computes its input {absent[0]!r}"
            elif node not in unsupported:
                try:
                    results = self._convert(node, [known.get(key) for key in node.inputs])
                except Error as error:
                    failures[node] = str(error)
                except MALFORMED as error:
                    failures[node] = f"its operands or attributes are not valid ({error})"
                else:
                    for key, result in zip(node.outputs, results, strict=False):
                        shared = isinstance(result, Value) and readers[key] > 1  # folding would repeat its work
                        known[key] = replace(result, rescaled=None) if shared else result
                    known.pop(None, None)
            for key in node.inputs:  # a fold leaves a layer's earlier weights behind
                readers[key] -= 1
                if not readers[key]:
                    known.pop(key, None)
        return failures

    def _refusal(self, failures: Mapping[Node, str]) -> Error:
        groups: dict[str, list[str]] = defaultdict(list)
        for node in self.nodes:
            if node in failures:
                groups[f"{node.kind}: {failures[node] or 'no such operator here'}"].append(repr(node.name))
        lines = (f"  {what}; in node{'s' * (len(at) > 1)} {', '.join(at)}" for what, at in groups.items())
        return Error("\n".join([f"{self.path} has unsupported operators:", *lines]))

    def __repr__(self) -> str:
        return f"<{self.__name__}: ({', '.join(map(str, self.inputs))}) -> {', '.join(self.output_names)}>"


def _static(dimensions: Sequence[int | str | None] | None) -> bool:
    return dimensions is not None and all(type(extent) is int for extent in dimensions)
