"""Top-k, non-maximum suppression and detection, against ONNX Runtime, LiteRT and their formulas."""

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import each_result, last
from operator_cases import case, check, on_every_target, quantized, random, real, share

import acl_tvm as acl
from bench.one_node import runtime


def ranked(x, k, axis=-1, largest=True):
    keys = x.astype(object) if x.dtype.itemsize == 8 else np.nan_to_num(real(x), nan=np.inf, posinf=1e300)
    order = np.argsort(-keys if largest else keys, axis, stable=True).take(range(k), axis)
    values = np.take_along_axis(real(x) if isinstance(x, acl.Quantized) else x, order, axis)
    return each_result(acl.top_k, x, k=k, axis=axis, largest=largest, gives=[values, order.astype("int32")])


@on_every_target
def test_top_k(target, wide):
    x, targets = random((6, 203)), np.array([3, 203, -1, 0, 7, 9])
    odd = np.float32([0, -0.0, np.nan, np.inf, -np.inf, 0, -np.nan, 1e-40, -1])
    x[4, 7] = np.inf
    above = (x > x[range(6), targets % 203][:, None]).sum(1)
    cases = [
        *ranked(x, 5),
        *ranked(odd, 9),
        *ranked(quantized((40, 3)), 17, axis=0, largest=False),
        ranked(random(50, "uint32"), 3)[1],
        *ranked(np.tile(random((2, 35), "int64"), 2), 9, largest=False),
        *ranked(np.uint64([2**63, 5, 2**64 - 1, 0, 2**63 + 1, 5, 2**32 + 5]), 7),
        case(acl.in_top_k, x, targets, k=100, gives=(above < 100) & [True, False, True, True, False, True]),
    ]
    check(share(cases, target, wide, 2), target)


@pytest.mark.parametrize("target", ["host", pytest.param("rpi5", marks=pytest.mark.wide)])
def test_top_k_by_sorting(target):
    odd = np.float32([0, -0.0, np.nan, np.inf, -np.inf, 0, -np.nan, 1e-40, -1])
    rows = (odd, 9), (random((3, 700)), 650), (np.tile(random((2, 35), "int64"), 2), 70)
    check([ranked(x, k, largest=k > 99)[1] for x, k in rows], target, schedule="radix")


@settings(max_examples=6)
@given(st.integers(1, 70), st.integers(0, 70), st.booleans())
def test_any_top_k(length, k, largest):
    check(ranked(random((3, length), "int8") // 16, min(k, length), largest=largest)[1:])


def suppressed(boxes, scores, wanted, iou, floor=None):
    """Return ONNX Runtime's choice for boxes (B, N, 4) and scores (B, classes, N)."""
    limits = np.array([wanted]), np.float32([iou]), None if floor is None else np.float32([floor])
    chosen = runtime("NonMaxSuppression", boxes, scores, *limits)
    expected = np.full((*scores.shape[:2], wanted), -1, "int32")
    for row in np.ndindex(scores.shape[:2]):
        found = chosen[(chosen[:, :2] == row).all(1), 2]
        expected[row][: len(found)] = found
    return expected


@on_every_target
def test_non_max_suppression(target, wide):
    boxes, scores = random((2, 150, 4)), random((2, 3, 150))
    boxes[:, :9, 2] = boxes[:, :9, 0]  # no area
    cases = [
        case(
            acl.non_max_suppression,
            boxes[:, None],
            scores,
            max_output=wanted,
            iou_threshold=iou,
            score_threshold=floor,
            gives=suppressed(boxes, scores, wanted, iou, floor),
        )
        for wanted, iou, floor in [(37, 0.3, None), (160, 0.1, 0.5), (2, 0.5, 9.0)]
    ]
    check(share(cases, target, wide), target)


def litert_detections(inputs, **options):
    model, graph, node, code = schema.ModelT(), schema.SubGraphT(), schema.OperatorT(), schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
    code.customCode, node.customOptions = "TFLite_Detection_PostProcess", list(flexbuffers.Dumps(options))
    graph.tensors = [schema.TensorT() for _ in range(7)]
    for tensor, shape in zip(graph.tensors, [*(x.shape for x in inputs), (), (), (), ()], strict=True):
        tensor.shape, tensor.name = list(shape), "t"
    node.inputs, node.outputs = graph.inputs, graph.outputs = [0, 1, 2], [3, 4, 5, 6]
    graph.operators, model.version = [node], 3
    model.subgraphs, model.operatorCodes, model.buffers = [graph], [code], [schema.BufferT()]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    interpreter = Interpreter(model_content=bytes(builder.Output()))
    interpreter.allocate_tensors()
    for position, x in enumerate(inputs):
        interpreter.set_tensor(position, x)
    interpreter.invoke()
    return [interpreter.get_tensor(position) for position in graph.outputs]


@pytest.mark.parametrize(
    "regular, labels, target",
    [
        (False, 2, "host"),
        (True, 1, "host"),
        (False, 1, "mali-g610"),
        pytest.param(True, 1, "rpi5", marks=pytest.mark.wide),
    ],
)
def test_detection_post_process(regular, labels, target):
    inputs = random((1, 60, 4)), random((1, 60, 4), seed=1), abs(random((60, 4))) / 3 + np.float32(0.2)
    *expected, count = litert_detections(
        inputs,
        max_detections=25,
        max_classes_per_detection=labels,
        detections_per_class=4,
        use_regular_nms=regular,
        nms_score_threshold=0.9,
        nms_iou_threshold=0.3,
        num_classes=3,
        y_scale=10.0,
        x_scale=10.0,
        h_scale=5.0,
        w_scale=5.0,
    )
    program = acl.build(
        acl.detection_post_process,
        *(acl.Spec(x.shape) for x in inputs),
        max_detections=25,
        score_threshold=0.9,
        target=target,
        iou_threshold=0.3,
        max_classes_per_detection=labels,
        regular_nms=regular,
        detections_per_class=4,
    )
    *results, found = program.on(guard=True)(*inputs)
    assert 3 < found == count < 25
    used = int(count[0]) * labels
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result[:, :used], wanted[:, :used], atol=1e-6)
        assert result.shape == wanted.shape and not result[:, used:].any()


def moved(boxes, deltas, image):
    """Faster R-CNN's decoding, for deltas (N, classes, 4)."""
    size = (boxes[:, 2:] - boxes[:, :2] + 1)[:, None]
    centre, half = boxes[:, None, :2] + size * (0.5 + deltas[..., :2]), size * np.exp(deltas[..., 2:]) / 2
    return (
        np.concatenate([centre - half, centre + half], -1)
        .clip(0, np.tile(image[::-1], 2) - 1)
        .astype("float32")
    )


@on_every_target
def test_anchors_and_their_decoding(target, wide):
    boxes, deltas = np.sort(abs(random((13, 2, 2))) * 30, 1).reshape(13, 4), random((13, 3, 4))
    shapes = [(30, 30), (60, 60), (30 * 2**0.5, 30 / 2**0.5), (30 / 2**0.5, 30 * 2**0.5)]
    priors = [
        [(x - w / 2) / 90, (y - h / 2) / 100, (x + w / 2) / 90, (y + h / 2) / 100]
        for y in (25, 75)
        for x in (15, 45, 75)
        for w, h in shapes
    ]
    priors = np.float32([np.clip(priors, 0, 1), [[0.1, 0.1, 0.2, 0.2]] * 24])
    expected = 2 * moved(boxes / 2, deltas / [2, 2, 4, 4], (30, 40)).reshape(13, 12)
    options = {"image_size": (60, 80), "weights": (2, 2, 4, 4), "scale": 2, "apply_scale": True}
    steps, moves = acl.Quantized((boxes * 8).astype("uint16"), 0.125), quantized((13, 4), "uint8", 0.01, 128)
    exact = moved(real(steps), real(moves)[:, None], (60, 80))[:, 0]
    cases = [
        case(acl.bounding_box_transform, steps, moves, image_size=(60, 80), gives=exact),
        case(
            acl.prior_box,
            grid=(2, 3),
            image_size=(100, 90),
            min_sizes=30,
            max_sizes=120,
            aspect_ratios=[1, 2],
            clip=True,
            variances=(0.1, 0.1, 0.2, 0.2),
            gives=priors,
        ),
        case(acl.bounding_box_transform, boxes, deltas.reshape(13, 12), **options, gives=expected, within=1e-5),
    ]
    check(share(cases, target, wide), target)


@pytest.mark.parametrize(
    "target", ["host", *(pytest.param(x, marks=pytest.mark.wide) for x in ("rpi5", "mali-g610"))]
)
def test_generate_proposals(target):
    scores = random((1, 2, 5, 6))
    deltas = random((1, 8, 5, 6)) / 3
    anchors = np.float32([[-8, -8, 23, 23], [0, -16, 15, 31]])
    grid = np.array(
        [anchor + 16 * np.float32([x, y, x, y]) for y in range(5) for x in range(6) for anchor in anchors]
    )
    best = np.argsort(-last(scores).ravel())[:40]
    boxes, merits = moved(grid, last(deltas).reshape(-1, 1, 4), (80, 96))[best, 0], last(scores).ravel()[best]
    large = (boxes[:, 2:] - boxes[:, :2] + 1).min(1) >= 16
    boxes, merits = boxes[large], merits[large]
    chosen = suppressed(boxes[None] + np.float32([0, 0, 1, 1]), merits[None, None], 30, 0.2)[0, 0]
    chosen = chosen[chosen >= 0]
    options = {
        "pre_nms_top_n": 40,
        "post_nms_top_n": 30,
        "iou_threshold": 0.2,
        "layout": "NCHW",
        "target": target,
    }
    program = acl.build(
        acl.generate_proposals, acl.Spec(scores.shape), acl.Spec(deltas.shape), anchors, (80, 96), **options
    )
    regions, kept, count = program.on(guard=True)(scores, deltas)
    assert count == len(chosen) < 30
    np.testing.assert_allclose(regions, np.pad(boxes[chosen], ((0, 30 - count), (1, 0))), atol=1e-4)
    np.testing.assert_array_equal(kept, np.pad(merits[chosen], (0, 30 - count)))


def test_bad_arguments():
    with pytest.raises(acl.Error, match="k=5 must be a whole number, from 0 to 4"):
        acl.top_k(random(4), 5)
    with pytest.raises(acl.Error, match="iou_threshold=2 must be from 0 to 1"):
        acl.non_max_suppression(random((3, 4)), random(3), 1, iou_threshold=2)
