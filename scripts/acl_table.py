"""Writes the table of docs/acl.md, by trying each entry of ACL's operator list on each type and back end."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import acl_tvm as acl
from acl_tvm.graph.tracing import trace

PAGE = Path(__file__).parent.parent / "docs" / "acl.md"
HEADER = "| ACL | acl_tvm | Types | Back ends |\n|---|---|---|---|\n"
BACK_ENDS = {"CPU": "rpi5", "OpenCL": "mali-g610"}
PLAIN = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "bool": "bool"}
PLAIN |= {
    f"{sign}{bits}": f"{name}{bits}" for bits in (8, 16, 32, 64) for sign, name in (("U", "uint"), ("S", "int"))
}
QUANTIZED = {"QU8": "uint8", "QS8": "int8", "QS16": "int16"}
TYPES = [*PLAIN, *QUANTIZED]
F, Q8, INTEGERS = "F32 F16", "QU8 QS8", "U8 S8 U16 S16 U32 S32"
FQ, ALL = f"{F} {Q8}", " ".join(TYPES)
GROUPS = {"all": ALL, "floats": f"{F} BF16", "integers": f"{INTEGERS} U64 S64", "Q8": Q8}


class Operands:
    """Makes the inputs of an example, of one of the table's types."""

    def __init__(self, label: str) -> None:
        self.quantized, self.dtype = label in QUANTIZED, {**PLAIN, **QUANTIZED}[label]
        self.out: dict[str, Any] = {"out_scale": 0.5} if self.quantized else {}
        self.row = self(4)
        self.matrix = self(4, 4)
        self.image = self(1, 4, 4, 4)
        self.volume = self(1, 2, 2, 2, 2)

    def __call__(self, *shape: int) -> acl.Spec:
        return acl.Spec(shape, self.dtype, 1 / 64 if self.quantized else None)


Call = tuple[tuple[Any, ...], dict[str, Any]]


def given(*args: Any, **options: Any) -> Call:
    return args, options


class Entry(NamedTuple):
    names: str  # in ACL's list
    functions: str  # ours; each takes the example's arguments
    types: str  # the main operand's in ACL, on either back end
    example: Callable[[Operands], Call]
    how: str = ""

    def calls(self, label: str) -> Iterator[tuple[Callable[..., Any], Call]]:
        for name in self.functions.split():
            yield getattr(acl, name), self.example(Operands(label))

    def takes(self, label: str) -> bool:
        try:
            for fn, (args, options) in self.calls(label):
                trace(fn, args, options)
        except acl.Error:
            return False
        return True

    def back_ends(self) -> Iterator[str]:
        fn, (args, options) = next(self.calls(self.types.split()[0]))
        for name, target in BACK_ENDS.items():
            acl.validate(fn, *args, target=target, **options)
            yield name


def _one(o: Operands) -> Call:
    return given(o.matrix)


def _two(o: Operands) -> Call:
    return given(o.matrix, o.matrix)


def _product(o: Operands) -> Call:
    return given(o.matrix, o.matrix, **o.out)


def _filtered(o: Operands) -> Call:
    return given(o.image, o(2, 3, 3, 4), **o.out)


def _blocks(o: Operands) -> Call:
    return given(o(4, 2, 2, 4), 2)


def _lstm(o: Operands) -> Call:
    return given(o(1, 4), o(8, 4), o(8, 2))


ROIS, BOXES = np.array([[0, 0, 0, 2, 3]], "float32"), np.array([[0, 0, 1, 1]] * 4, "float32")
ENTRIES = [
    Entry("GEMM", "gemm", f"{F} BF16", _product),
    Entry("MatMul", "matmul", f"{FQ} BF16", _product),
    Entry("FullyConnectedLayer", "fully_connected", FQ, _product),
    Entry("GEMMLowpMatrixMultiplyCore", "gemm", Q8, _product, "on 8-bit operands"),
    Entry("GEMMLowpOutputStage", "output_stage", "S32", lambda o: given(o.matrix, multiplier=0.5)),
    Entry(
        "ConvertFullyConnectedWeights",
        "convert_fully_connected_weights",
        ALL,
        lambda o: given(o.matrix, (2, 1, 2)),
    ),
    Entry("ReorderLayer", "reorder_weights", "F32", _one, "then `cast` for BF16"),
    Entry("ConvolutionLayer GEMMConv2d", "conv2d", f"{FQ} BF16", _filtered),
    Entry("GEMMConvolutionLayer", "conv2d", f"{FQ} BF16", _filtered, 'built with `schedule="im2col"`'),
    Entry("DirectConvolutionLayer", "conv2d", FQ, _filtered, 'built with `schedule="direct"`'),
    Entry("WinogradConvolutionLayer", "conv2d", F, _filtered, 'built with `schedule="winograd"`, for floats'),
    Entry("FFTConvolutionLayer", "fft_conv2d", F, lambda o: given(o(1, 2, 2, 1), o(1, 2, 2, 1))),
    Entry("DepthwiseConvolutionLayer", "depthwise_conv2d", FQ, lambda o: given(o.image, o(3, 3, 4), **o.out)),
    Entry(
        "DeconvolutionLayer DirectDeconvolutionLayer GEMMDeconvolutionLayer", "conv2d_transpose", FQ, _filtered
    ),
    Entry("Conv3D", "conv3d", FQ, lambda o: given(o.volume, o.volume, **o.out)),
    Entry("DeconvolutionLayerUpsample", "insert_zeros", ALL, _blocks),
    Entry("ActivationLayer", "activation", f"{FQ} QS16", lambda o: given(o.matrix, "relu")),
    Entry("PReluLayer", "prelu", FQ, _two),
    Entry("ArithmeticAddition", "add", f"{FQ} QS16 U8 S16 S32", _two),
    Entry("ArithmeticSubtraction", "subtract", f"{FQ} QS16 U8 S16 S32", _two),
    Entry("ElementwiseOperations", "maximum minimum squared_difference", f"{FQ} QS16 U8 S16 S32 U32", _two),
    Entry("ElementwiseOperations", "divide power", F, _two),
    Entry("Comparison", "equal not_equal less less_equal greater greater_equal", ALL, _two),
    Entry("PixelWiseMultiplication", "multiply", f"{FQ} QS16 U8 S16 S32", _two),
    Entry("AddMulAdd", "add_mul_add", FQ, lambda o: given(o.matrix, o.matrix, o.row, o.row)),
    Entry("ElementwiseUnaryLayer", "rsqrt exp negative log abs round sin", f"{F} S32", _one),
    Entry("Floor", "floor", F, _one),
    Entry("Select", "select", ALL, lambda o: given(acl.Spec(4, "bool"), o.row, o.row)),
    Entry("BitwiseAnd BitwiseOr BitwiseXor", "bitwise_and bitwise_or bitwise_xor", "U8", _two),
    Entry("BitwiseNot", "bitwise_not", "U8", _one),
    Entry("Logical LogicalAnd LogicalOr", "logical_and logical_or", "U8", _two),
    Entry("LogicalNot", "logical_not", "U8", _one),
    Entry("Cast DepthConvertLayer", "cast", ALL, lambda o: given(o.matrix, "int16")),
    Entry("QuantizationLayer", "quantize", FQ, lambda o: given(o.matrix, 0.1)),
    Entry("DequantizationLayer", "dequantize", f"{Q8} QS16", _one),
    Entry("PoolingLayer", "pool2d", FQ, lambda o: given(o.image, "avg", 2)),
    Entry(
        "MaxUnpoolingLayer", "max_unpool2d", FQ, lambda o: given(o.image, acl.Spec((1, 4, 4, 4), "uint32"), 8)
    ),
    Entry("Pooling3dLayer", "pool3d", FQ, lambda o: given(o.volume, "max", 2)),
    Entry("Scale", "resize", f"{FQ} U8 S8 S16", lambda o: given(o.image, 5)),
    Entry("CropResize", "crop_resize", ALL, lambda o: given(o.image, BOXES, [0] * 4, 2)),
    Entry("Crop", "crop", ALL, lambda o: given(o.image, 1, 2)),
    Entry("BatchNormalizationLayer", "batch_normalization", F, lambda o: given(o.image, o.row, o.row)),
    Entry(
        "FuseBatchNormalization", "fuse_batch_normalization", F, lambda o: given(o.matrix, o.row, o.row, o.row)
    ),
    Entry("InstanceNormalizationLayer", "instance_normalization", F, lambda o: given(o.image)),
    Entry("L2NormalizeLayer", "l2_normalize", F, _one),
    Entry("MeanStdDevNormalizationLayer", "layer_normalization", F, _one, "with `epsilon=1e-8`"),
    Entry("NormalizationLayer", "local_response_normalization", F, lambda o: given(o.image)),
    Entry("NormalizePlanarYUVLayer", "normalize_planar_yuv", FQ, lambda o: given(o.image, o.row, o.row)),
    Entry("SoftmaxLayer", "softmax log_softmax", FQ, _one),
    Entry("ReductionOperation", "sum prod sum_of_squares min max", f"{FQ} S32", _one, "and the next two rows"),
    Entry("ReduceMean", "mean", FQ, _one),
    Entry("ArgMinMaxLayer", "argmin argmax", f"{FQ} S32", _one),
    Entry(
        "TopKV",
        "in_top_k",
        f"{FQ} S32",
        lambda o: given(o.matrix, acl.Spec(4, "uint32"), 2),
        "see also `top_k`",
    ),
    Entry("ConcatenateLayer", "concatenate", FQ, lambda o: given([o.row, o.row])),
    Entry("Split", "split", ALL, lambda o: given(o.matrix, 2)),
    Entry("StackLayer", "stack", ALL, lambda o: given([o.row, o.row])),
    Entry("Unstack", "unstack", ALL, lambda o: given(o(2, 4))),
    Entry("Slice StridedSlice", "slice", ALL, lambda o: given(o.matrix, 1, 4, 2)),
    Entry("Gather", "gather", ALL, lambda o: given(o.matrix, [2, 0])),
    Entry("Tile", "tile", ALL, lambda o: given(o.matrix, 2)),
    Entry("Transpose Permute", "transpose", ALL, _one),
    Entry("ReshapeLayer", "reshape", ALL, lambda o: given(o.matrix, -1)),
    Entry("FlattenLayer", "flatten", ALL, _one),
    Entry("Copy", "copy", ALL, _one),
    Entry("Fill", "fill", ALL, lambda o: given(4, 1, o.dtype, scale=o.row.scale)),
    Entry("Reverse", "reverse", ALL, _one),
    Entry("Scatter", "scatter", f"{F} {INTEGERS}", lambda o: given(o.matrix, [2], o.row)),
    Entry("PadLayer FillBorder", "pad", ALL, lambda o: given(o.matrix, 1)),
    Entry("ChannelShuffleLayer", "channel_shuffle", ALL, _blocks),
    Entry("SpaceToDepthLayer ReorgLayer", "space_to_depth", ALL, _blocks),
    Entry("DepthToSpaceLayer", "depth_to_space", ALL, _blocks),
    Entry("SpaceToBatchLayer", "space_to_batch", ALL, _blocks),
    Entry("BatchToSpaceLayer", "batch_to_space", ALL, _blocks),
    Entry("Range", "arange", f"{F} {INTEGERS} QU8", lambda o: given(4, dtype=o.dtype, **o.out)),
    Entry("RNNLayer", "rnn", F, lambda o: given(o.matrix, o.matrix, o.matrix)),
    Entry("LSTMLayer", "lstm", F, _lstm),
    Entry("LSTMLayerQuantized QLSTMLayer", "qlstm", Q8, _lstm),
    Entry("BoundingBoxTransform", "bounding_box_transform", f"{F} QU8", lambda o: given(BOXES, o.matrix, 8)),
    Entry(
        "GenerateProposalsLayer",
        "generate_proposals",
        f"{F} QU8",
        lambda o: given(o(1, 2, 2, 1), o(1, 2, 2, 4), BOXES[:1], 64, min_size=0),
    ),
    Entry("PriorBoxLayer", "prior_box", "F32", lambda o: given(2, 16, 4) if o.dtype == "float32" else given()),
    Entry("ROIAlignLayer", "roi_align", FQ, lambda o: given(o.image, ROIS, 2)),
    Entry("ROIPoolingLayer", "roi_pool", f"{F} QU8", lambda o: given(o.image, ROIS.astype("uint16"), 2)),
    Entry(
        "DetectionPostProcessLayer",
        "detection_post_process",
        f"F32 {Q8}",
        lambda o: given(o(1, 4, 4), o(1, 4, 3), BOXES),
    ),
    Entry("FFT1D", "fft", F, lambda o: given(o(4, 2))),
    Entry("FFT2D", "fft2", F, lambda o: given(o(2, 4, 2))),
]


def _summary(labels: list[str]) -> str:
    names: list[str] = []
    for name, members in GROUPS.items():
        if set(members.split()) <= set(labels):
            names, labels = [*names, name], [label for label in labels if label not in members.split()]
    return ", ".join(names + labels)


def table() -> str:
    """Raise if an entry lacks one of ACL's types, or a back end."""
    rows = []
    for entry in ENTRIES:
        taken = list(filter(entry.takes, TYPES))
        if missing := set(entry.types.split()) - set(taken):
            raise acl.Error(f"{entry.functions} does not take {', '.join(missing)}, as {entry.names} does")
        functions = ", ".join(filter(None, [*(f"`{name}`" for name in entry.functions.split()), entry.how]))
        cells = ", ".join(entry.names.split()), functions, _summary(taken), ", ".join(entry.back_ends())
        rows.append(f"| {' | '.join(cells)} |\n")
    return HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text("utf-8").partition(HEADER)[0] + table(), "utf-8")
