"""RNN and LSTM against ONNX Runtime, their further options against the formulas, and QLSTM against both."""

import numpy as np
import pytest
from layouts import each_result
from operator_cases import case, check, on_every_target, quantized, random, real, share
from scipy.special import expit

import acl_tvm as acl
from bench.one_node import session


def weights(*shape, seed=0):
    return random(shape, seed=seed) / np.float32(3)


def by_onnx(x, w, r, bias, h0, c0, peepholes):
    def ordered(stacked, gates):  # ONNX stacks i, o, f, c
        return np.concatenate([np.split(stacked, len(gates))[gate] for gate in gates])[None]

    w, r, bias = (ordered(each, [0, 3, 1, 2]) for each in (w, r, bias))
    inputs = (
        x,
        w,
        r,
        np.concatenate([bias, 0 * bias], 1),
        None,
        h0[None],
        c0[None],
        ordered(peepholes, [0, 2, 1]),
    )
    h, _, c = session("LSTM", *inputs, outputs=3, hidden_size=c0.shape[1])()
    return h[:, 0], c[0]


def by_formula(
    x, w, r, bias, h, c, peepholes, layer_norm, projection, projection_bias, cell_clip, projection_clip
):
    """Coupled gates, with every option."""
    history, gain, shift, peep = [], np.split(layer_norm, 3), np.split(bias, 3), np.split(peepholes, 2)

    def gate(number, total):
        return (total - total.mean(1, keepdims=True)) / total.std(1, keepdims=True) * gain[number] + shift[
            number
        ]

    for step in x:
        f, g, o = np.split(step @ w.T + h @ r.T, 3, 1)
        f = expit(gate(0, f + c * peep[0]))
        c = (f * c + (1 - f) * np.tanh(gate(1, g))).clip(-cell_clip, cell_clip)
        hidden = expit(gate(2, o + c * peep[1])) * np.tanh(c)
        history.append(h := (hidden @ projection.T + projection_bias).clip(-projection_clip, projection_clip))
    return np.stack(history), c


def lstm(x, w, r, bias, h0, c0, peepholes):
    return acl.lstm(x, w, r, bias, h0, c0, peepholes=peepholes)


@on_every_target
def test_sequences(target, wide):
    x, h0, c0 = random((6, 5, 7)), weights(5, 19), weights(5, 19, seed=1)
    operands = x, weights(76, 7), weights(76, 19), weights(76), h0, c0, weights(57)
    w, r, bias = weights(19, 7), weights(19, 19), weights(19)
    plain = session("RNN", x[:, :1].copy(), w[None], r[None], np.r_[bias, 0 * bias][None], hidden_size=19)()[0][
        :, 0
    ]
    cases = [
        *each_result(lstm, *operands, gives=by_onnx(*operands), within=1e-5),
        case(lambda x: acl.rnn(x, w, r, bias), x[:, :1].astype("float32"), gives=plain, within=1e-5),
    ]
    check(share(cases, target, wide), target)


def test_one_step_in_float16():
    operands = [
        random((1, 2, 3)),
        weights(16, 3),
        weights(16, 4),
        weights(16),
        weights(2, 4),
        weights(2, 4),
        weights(12),
    ]
    h, c = by_onnx(*operands)
    halves = [each.astype("float16") for each in operands]
    np.testing.assert_allclose(lstm(halves[0][0], *halves[1:]), [h[0], c], atol=3e-3)


def test_a_long_sequence_is_no_more_kernels():
    w, r = weights(8, 3), weights(8, 2)
    program = acl.build(lambda x: acl.lstm(x, w, r)[0], acl.Spec((5000, 1, 3)))
    assert len(program.reports) <= 3
    assert "steps are serial" in program.explain()


OPERANDS = {"w": (48, 7), "r": (48, 6), "bias": (48,), "h0": (2, 6), "c0": (2, 16), "peepholes": (32,)}
OPERANDS |= {"layer_norm": (48,), "projection": (6, 16), "projection_bias": (6,)}
CLIPS = {"cell_clip": 0.5, "projection_clip": 0.4}


@pytest.mark.parametrize(
    "target", ["host", *(pytest.param(x, marks=pytest.mark.wide) for x in ("rpi5", "mali-g610"))]
)
def test_every_option(target):
    x, given = random((3, 2, 7)), {name: weights(*shape, seed=len(name)) for name, shape in OPERANDS.items()}
    results = acl.build(lambda x: acl.lstm(x, **given, **CLIPS), acl.Spec(x.shape), target=target).on(
        guard=True
    )(x)
    for result, expected in zip(results, by_formula(x, *given.values(), **CLIPS), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-5)


def test_qlstm_follows_the_float_layer_with_the_same_bits_everywhere(wide):
    def rounded(values, dtype, scale, zero_point=0):
        limits = np.iinfo(dtype)
        return acl.Quantized(
            np.rint(values / scale + zero_point).clip(limits.min, limits.max).astype(dtype), scale, zero_point
        )

    kinds = dict.fromkeys(OPERANDS, ("int8", 2**-7)) | dict.fromkeys(
        ["c0", "peepholes", "layer_norm"], ("int16", 2**-12)
    )
    kinds |= {"h0": ("int8", 2**-8, 5), "bias": ("int32", 2**-22), "projection_bias": ("int32", 2**-14)}
    given = {name: rounded(weights(*shape, seed=len(name)), *kinds[name]) for name, shape in OPERANDS.items()}
    x = rounded(random((3, 2, 7)), "int8", 0.03, -4)
    targets = ["host", "rpi5", "mali-g610"] if wide else ["host"]
    results = [acl.build(lambda x: acl.qlstm(x, **given, **CLIPS), x.spec, target=each)(x) for each in targets]
    for position, expected in enumerate(by_formula(real(x), *map(real, given.values()), **CLIPS)):
        np.testing.assert_allclose(real(results[0][position]), expected, atol=0.015)
        for other in results[1:]:
            np.testing.assert_array_equal(other[position].values, results[0][position].values)


@pytest.mark.parametrize("target", ["host", "rpi5", pytest.param("rpi4", marks=pytest.mark.wide)])
def test_a_quantized_sequence_has_the_bits_of_its_single_steps(target, wide):
    kinds = [
        (5, "uint8", "int8", 0),
        (1, "int8", "int8", 0),
        (2, "uint8", "uint8", 120),
        (3, "int8", "uint8", 0),
    ]
    for batch, dtype, weights_dtype, zero_point in kinds if wide else kinds[:1]:
        x, h = (quantized(shape, dtype, 2**-7, 9) for shape in ((3, batch, 6), (batch, 37)))
        w, r = (quantized((4 * 37, size), weights_dtype, 2**-9, zero_point) for size in (6, 37))
        c = quantized((batch, 37), "int16", 2**-14, 0)
        history, _ = acl.build(acl.qlstm, x.spec, w, r, None, h, c, target=target).on(guard=True)(x)
        step = acl.build(acl.qlstm, x.spec.reshaped(x.shape[1:]), w, r, None, h.spec, c.spec)
        for given, expected in zip(x.values, history.values, strict=True):
            h, c = step(given, h, c)
            np.testing.assert_array_equal(h.values, expected)


@on_every_target
def test_acl_s_own_example_of_a_quantized_lstm(target):
    """The numbers of LSTMLayerQuantized's small case, from ACL's validation suite (MIT licence)."""
    w = """47 168 66 239 6 42 237 236 204 193 148 59 113 17 66 197 172 101 184 209 165 82 108 209
        203 244 219 114 130 16 163 222"""
    r = """162 168 7 95 91 155 108 216 255 100 48 188 58 37 186 147
        46 58 47 170 246 96 12 99 68 23 186 161 237 164 89 6
        234 99 71 206 205 159 64 253 191 148 116 8 209 136 59 138
        23 241 137 36 206 5 227 56 254 176 231 47 18 201 161 11"""
    bias = """-103038 30525 115255 -38154 -23428 126970 116806 46307
        128006 69949 -42808 42568 -67066 -53607 47233 7300"""
    expected = "128 130 36 134 128 131 35 133 128 129 12 137 128 131 10 136 128 129 8 140 128 130 6 138"

    def unit(text, *shape):
        return acl.Quantized(np.array(text.split(), "uint8").reshape(shape), 1 / 128, 128)

    x = unit("106 193 155 150 " * 3, 3, 2, 2)
    # ACL multiplies [x, h] by [r, w], so the first columns of r meet x.
    joined = np.hstack([unit(r, 16, 4).values, unit(w, 16, 2).values])
    w, r = (acl.Quantized(part, 1 / 128, 128) for part in np.hsplit(joined, [2]))
    program = acl.build(acl.qlstm, x.spec, w, r, np.array(bias.split(), "int32"), target=target)
    np.testing.assert_allclose(real(program(x)[0]), real(unit(expected, 3, 2, 4)), atol=1 / 128)


def test_bad_arguments():
    x = random((2, 3))
    with pytest.raises(acl.Error, match="must stack 4 gates"):
        acl.lstm(x, weights(10, 3), weights(10, 4))
    with pytest.raises(acl.Error, match=r"c0 has shape \(2, 3\).*\(2, 4\)"):
        acl.lstm(x, weights(16, 3), weights(16, 4), c0=x)
    with pytest.raises(acl.Error, match="x is float32"):
        acl.qlstm(x, weights(16, 3), weights(16, 4))
