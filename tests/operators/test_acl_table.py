"""Every entry of ACL's operator list has a function that works."""

import pytest

import acl_table
import acl_tvm as acl
from acl_tvm.graph.tracing import trace
from acl_tvm.harness.cases import arrays_of
from acl_tvm.harness.reference import expect
from acl_tvm.operators import catalogue
from bench import operators

LISTED = """GEMM MatMul FullyConnectedLayer GEMMLowpMatrixMultiplyCore GEMMLowpOutputStage
    ConvertFullyConnectedWeights ReorderLayer ConvolutionLayer GEMMConvolutionLayer GEMMConv2d
    DirectConvolutionLayer WinogradConvolutionLayer FFTConvolutionLayer DepthwiseConvolutionLayer
    DeconvolutionLayer Conv3D DirectDeconvolutionLayer GEMMDeconvolutionLayer DeconvolutionLayerUpsample
    ActivationLayer PReluLayer ArithmeticAddition ArithmeticSubtraction ElementwiseOperations Comparison
    PixelWiseMultiplication AddMulAdd ElementwiseUnaryLayer Floor Select BitwiseAnd BitwiseOr BitwiseXor
    BitwiseNot Logical LogicalAnd LogicalOr LogicalNot Cast DepthConvertLayer QuantizationLayer
    DequantizationLayer PoolingLayer MaxUnpoolingLayer Pooling3dLayer Scale CropResize Crop
    BatchNormalizationLayer FuseBatchNormalization InstanceNormalizationLayer L2NormalizeLayer
    MeanStdDevNormalizationLayer NormalizationLayer NormalizePlanarYUVLayer SoftmaxLayer ReductionOperation
    ReduceMean ArgMinMaxLayer TopKV ConcatenateLayer Split StackLayer Unstack Slice StridedSlice Gather Tile
    Transpose ReshapeLayer FlattenLayer Copy Fill Reverse Scatter PadLayer Permute ChannelShuffleLayer
    ReorgLayer BatchToSpaceLayer SpaceToBatchLayer DepthToSpaceLayer SpaceToDepthLayer FillBorder Range
    RNNLayer LSTMLayer LSTMLayerQuantized QLSTMLayer BoundingBoxTransform GenerateProposalsLayer PriorBoxLayer
    ROIAlignLayer ROIPoolingLayer DetectionPostProcessLayer FFT1D FFT2D""".split()


def test_the_manual_lists_all_97_with_acl_s_types():
    assert len(set(LISTED)) == 97
    assert {name for entry in acl_table.ENTRIES for name in entry.names.split()} == set(LISTED)
    assert acl_table.PAGE.read_text("utf-8").endswith(acl_table.table()), "run scripts/acl_table.py"


def examples(choose):
    """Return a function that makes every example's call, its arguments, and a name for each of its results."""
    calls = [
        (label, *call) for entry in acl_table.ENTRIES for label in choose(entry) for call in entry.calls(label)
    ]
    names = []

    def every(*operands):
        names.clear()
        results = []
        for (label, fn, (_, options)), args in zip(calls, operands, strict=True):
            found = fn(*args, **options)
            results += found if isinstance(found, tuple) else [found]
            names.extend([f"{fn.__name__} on {label}"] * (len(results) - len(names)))
        return results

    return every, [args for _, _, (args, _) in calls], names


def problems(program, fn, args, names):
    inputs = program.random_inputs()
    pairs = zip(names, expect(trace(fn, args, {}), inputs), arrays_of(program(*inputs)), strict=True)
    return [f"{name}: {problem}" for name, wanted, got in pairs if (problem := wanted.mismatch(got))]


def test_each_entry_runs_from_an_export(tmp_path):
    fn, args, names = examples(lambda entry: entry.types.split()[:1])
    acl.build(fn, *args).export(tmp_path)
    assert problems(acl.load(tmp_path), fn, args, names) == []


@pytest.mark.wide
@pytest.mark.parametrize("target", ["host", "rpi5", "mali-g610"])
@pytest.mark.parametrize("label", ["F32", "F16", "QU8", "QS8", "S32"])
def test_each_entry_runs_on_every_target(label, target):
    fn, args, names = examples(lambda entry: {label} & set(entry.types.split()))
    assert problems(acl.build(fn, *args, target=target).on(guard=True), fn, args, names) == []


def test_the_benchmark_times_every_operator():
    small = operators.SIZES["small"]
    timed = {case.name.split()[0] for family in operators.FAMILIES for case, _ in family(small)}
    assert {catalogue()[name] for name in timed} == set(catalogue().values())
