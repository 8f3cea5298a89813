"""Read an ONNX file, and convert its nodes: constants fold, and the rest go to converters or function bodies."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import defs, external_data_helper, helper, inliner, numpy_helper

from acl_tvm.errors import Error
from acl_tvm.importers.network import MALFORMED, Input, Network
from acl_tvm.importers.nodes import Key, Node, needed
from acl_tvm.importers.onnx import arithmetic, images, movement, neural, quantized, signals  # noqa: F401 (they fill the table)
from acl_tvm.importers.onnx.table import TABLE, dtype_of
from acl_tvm.importers.values import Operand, Scaled, Value, arranged, number, real
from acl_tvm.spec import Spec

OLDEST_OPSET = 7  # before it, broadcasting was not NumPy's
RANDOM = ("Random", "Bernoulli", "Multinomial")
SUBGRAPHS = ("If", "Loop", "Scan", "SequenceMap")
# Their converters take constants as they are, and keep quantized ones in integers.
UNFOLDED = {"Constant", "ConstantOfShape", "DequantizeLinear", "Identity", "If", "Reshape", "Transpose"}
UNFOLDED |= {"Shape", "Size", "Squeeze", "Unsqueeze"}


class OnnxNetwork(Network):
    def _read(self, content: bytes) -> None:
        if content[4:8] in (b"TFL3", b"ORTM"):
            kind = (
                "a TFLite model; use from_tflite" if content[4:8] == b"TFL3" else "in ONNX Runtime's own format"
            )
            raise Error(f"{self.path} is not an ONNX model: it is {kind}")
        try:
            model = onnx.load_model_from_string(content)
        except (DecodeError, UnicodeError):
            model = onnx.ModelProto()
        versions = {entry.domain.replace("ai.onnx", ""): entry.version for entry in model.opset_import}
        if not model.HasField("graph") or not versions:
            if content.startswith(b"\x08"):  # the tag of ir_version, which comes first
                raise Error(f"{self.path} is truncated or damaged; copy or download it again")
            raise Error(f"{self.path} is not an ONNX model: it starts with {content[:12]!r}")
        self._opset = versions.get("", OLDEST_OPSET)
        if self._opset < OLDEST_OPSET:
            raise Error(
                f"{self.path} has opset {self._opset}; convert it to {OLDEST_OPSET} or later with onnx.version_converter"
            )
        try:
            self._parse(inliner.inline_local_functions(model) if model.functions else model)
        except MALFORMED as error:
            raise Error(f"{self.path} is damaged: {error}") from None

    def _parse(self, model: onnx.ModelProto) -> None:
        self._graph = graph = model.graph
        for tensor in _tensors(graph):
            if external_data_helper.uses_external_data(tensor):
                self._load_external(tensor)
        if graph.sparse_initializer:
            raise Error(f"{self.path} has sparse weights, which are not supported")
        weights = {tensor.name for tensor in graph.initializer}  # older files list them as inputs too
        self.inputs = [self._input(each) for each in graph.input if each.name not in weights]
        self.output_names = [each.name for each in graph.output]
        self.outputs = list(self.output_names)
        self.nodes = _nodes(graph.node, self.outputs, self._opset)

    def _load_external(self, tensor: onnx.TensorProto) -> None:
        location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
        what = f"{self.path} keeps the weights {tensor.name!r} in {location!r}"
        if not (file := self.path.parent / location).exists():
            raise Error(f"{what}, which is missing; put that external data file beside the model")
        try:
            # A download cache links both files into one folder elsewhere; onnx follows no link itself.
            if file.is_symlink() and file.resolve().parent == self.path.resolve().parent:
                entry = next(entry for entry in tensor.external_data if entry.key == "location")
                entry.value, folder = file.resolve().name, file.resolve().parent
            else:
                folder = self.path.parent
            external_data_helper.load_external_data_for_tensor(tensor, str(folder))
            tensor.data_location = onnx.TensorProto.DEFAULT
            numpy_helper.to_array(tensor)
        except (OSError, ValueError, onnx.checker.ValidationError) as error:
            raise Error(f"{what}, and that external data is truncated or cannot be used: {error}") from None
        self._digest.update(tensor.raw_data)

    def _input(self, declared: onnx.ValueInfoProto) -> Input:
        kind = declared.type.tensor_type
        try:
            spec = Spec((), dtype_of(kind.elem_type))
        except (Error, KeyError):
            found = helper.printable_type(declared.type) if kind.elem_type else "not a tensor"
            raise Error(
                f"the input {declared.name!r} of {self.path} is {found}, which is not supported"
            ) from None
        extents = (
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
            for d in kind.shape.dim
        )
        return Input(declared.name, declared.name, spec, tuple(extents) if kind.HasField("shape") else None)

    def _constants(self) -> dict[Key, Operand]:
        return self._initializers(self._graph)

    def _initializers(self, graph: onnx.GraphProto) -> dict[Key, Operand]:
        try:
            return {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        except MALFORMED as error:
            raise Error(f"{self.path} has damaged weights: {error}") from None

    def _unsupported(self) -> list[Node]:
        constants: set[Key] = {None, *(tensor.name for tensor in self._graph.initializer)}
        unsupported = []
        for node in self.nodes:
            if node.kind in ("Shape", "Size") or (_folds(node) and constants.issuperset(node.inputs)):
                constants.update(node.outputs)
            elif node.kind not in (*TABLE, "If") and not _function_version(node):
                unsupported.append(node)
        return unsupported

    def _convert(self, node: Node, operands: Sequence[Any]) -> Sequence[Operand]:
        if node.kind not in UNFOLDED and _folds(node) and not any(isinstance(x, Value) for x in operands):
            return _folded(node, operands)
        if node.kind == "If":
            branch = node.attributes["then_branch" if number("cond", operands[0]) else "else_branch"]
            known = dict(zip(node.inputs, operands, strict=True)) | self._initializers(branch)
            return self._inline(branch.node, known, [each.name for each in branch.output], node.version)
        if node.kind in TABLE:
            return TABLE.convert(node, operands)
        body = _function_body(node, operands)
        known = dict(zip(body.input, [*operands, *[None] * len(body.input)], strict=False))
        outputs = [name if key else None for name, key in zip(body.output, node.outputs, strict=False)]
        return self._inline(body.node, known, outputs, max(node.version, body.opset_import[0].version))

    def _inline(
        self, protos: Iterable[Any], known: dict[Key, Any], outputs: Sequence[Key], opset: int
    ) -> list[Any]:
        for inner, reason in self._run(_nodes(protos, outputs, opset), known, outputs, set()).items():
            raise Error(f"it holds a {inner.kind}: {reason}")
        return [key and known[key] for key in outputs]

    def _result(self, value: Operand) -> Any:
        return arranged(real(value))


def _nodes(protos: Iterable[onnx.NodeProto], outputs: Sequence[Key], opset: int) -> list[Node]:
    def read(proto: onnx.NodeProto) -> Node:
        kind = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"
        attributes = {each.name: _attribute(helper.get_attribute_value(each)) for each in proto.attribute}
        inputs = [name or None for name in (*proto.input, *_captured(proto))]
        name = proto.name or next(iter(proto.output), kind)
        return Node(kind, name, inputs, [name or None for name in proto.output], attributes, opset, proto)

    return needed(map(read, protos), outputs)


def _attribute(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_attribute, value))
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _graphs(proto: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in proto.attribute if each.HasField("g")]


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for proto in graph.node:
        yield from (each.t for each in proto.attribute if each.HasField("t"))
        for inner in _graphs(proto):
            yield from _tensors(inner)


def _captured(proto: onnx.NodeProto) -> list[str]:
    """Return the outer tensors that a node's subgraphs read."""
    names = []
    for graph in _graphs(proto):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in (*inner.input, *_captured(inner))]
        names += [name for name in (*read, *(each.name for each in graph.output)) if name not in own]
    return names


def _folds(node: Node) -> bool:
    return defs.has(node.kind) and not node.kind.startswith(RANDOM) and node.kind not in SUBGRAPHS


def _folded(node: Node, operands: Sequence[Any]) -> list[Operand]:
    """Evaluate a node of constants, such as the arithmetic on a shape, by ONNX's own definition."""
    from onnx.reference import ReferenceEvaluator

    feeds = {
        key: x.real() if isinstance(x, Scaled) else x
        for key, x in zip(node.inputs, operands, strict=True)
        if key
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        graph = helper.make_graph(
            [node.source],
            "",
            *([onnx.ValueInfoProto(name=key) for key in keys if key] for keys in (feeds, node.outputs)),
        )
        results = iter(ReferenceEvaluator(graph, opsets={"": node.version}).run(None, feeds))
    return [key and np.asarray(next(results)) for key in node.outputs]


def _function_version(node: Node) -> int | None:
    """Return the opset of a body in which ONNX defines a node by other operators, if it has one."""
    if not defs.has(node.kind, node.version) or node.kind.startswith(RANDOM) or node.kind in SUBGRAPHS:
        return None
    schema: Any = defs.get_schema(node.kind, node.version)
    versions = schema.all_function_opset_versions
    return max((each for each in versions if each <= node.version), default=min(versions, default=None))


def _function_body(node: Node, operands: Sequence[Any]) -> onnx.FunctionProto:
    if not (version := _function_version(node)):
        raise Error("no such operator here")
    schema: Any = defs.get_schema(node.kind, node.version)
    if version in schema.function_opset_versions:
        stored = schema.get_function_with_opset_version(version)
    else:
        types = [
            b""
            if x is None
            else helper.make_tensor_type_proto(
                helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
            ).SerializeToString()
            for x in operands
        ]
        stored = schema.get_context_dependent_function_with_opset_version(
            version, node.source.SerializeToString(), types
        )
    body = onnx.FunctionProto.FromString(stored)
    given = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
    given |= {each.name: each for each in node.source.attribute}
    for proto in body.node:
        for attribute in [each for each in proto.attribute if each.ref_attr_name]:
            if (name := attribute.name) and attribute.ref_attr_name in given:
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            else:
                proto.attribute.remove(attribute)
    return body
