"""Instance, L2 and local response normalisation, and the folding of batch normalisation."""

import numpy as np
from layouts import last
from operator_cases import case, check, on_every_target, random, share
from scipy import ndimage

import acl_tvm as acl
from bench.one_node import runtime


@on_every_target
def test_normalisations(target, wide):
    x, gamma, beta = random((2, 11, 5, 7)), random(11), random(11, seed=1)
    instance, lrn = runtime("InstanceNormalization", x, gamma, beta), acl.local_response_normalization
    plane = ndimage.uniform_filter(x**2, (1, 1, 3, 3), mode="constant")
    row = ndimage.uniform_filter(x**2, (1, 1, 1, 5), mode="constant") * 5
    cases = [
        case(acl.instance_normalization, x, gamma, beta, layout="NCHW", gives=instance, within=1e-5),
        case(acl.instance_normalization, last(x), gamma, beta, gives=last(instance), within=1e-5),
        case(acl.l2_normalize, x, axis=1, gives=runtime("LpNormalization", x, axis=1)),
        case(acl.l2_normalize, np.zeros((2, 9), "float16"), gives=np.zeros((2, 9), "float16")),
        case(lrn, last(x), alpha=0.5, gives=last(runtime("LRN", x, size=5, alpha=0.5))),
        case(
            lrn,
            x,
            size=3,
            alpha=1,
            beta=0.6,
            kappa=2,
            layout="NCHW",
            gives=runtime("LRN", x, size=3, alpha=1.0, beta=0.6, bias=2.0),
        ),
        case(lrn, last(x), size=3, alpha=1, beta=0.5, region="plane", gives=last(x / np.sqrt(1 + plane))),
        case(lrn, x, alpha=1, beta=1, region="row", scaled=False, layout="NCHW", gives=x / (1 + row)),
    ]
    check(share(cases, target, wide), target)


def test_fused_weights_do_the_work_of_both_layers():
    x, w, bias = random((1, 3, 4, 4)), random((5, 3, 2, 2)), random(5)
    mean, variance, gamma, beta = (random(5, seed=seed) ** 2 for seed in range(1, 5))
    expected = runtime(
        "BatchNormalization", runtime("Conv", x, w, bias), gamma, beta, mean, variance, epsilon=1e-3
    )
    fused, shift = acl.fuse_batch_normalization(w, bias, mean, variance, gamma, beta)
    np.testing.assert_allclose(runtime("Conv", x, fused, shift), expected, 1e-5, 1e-5)
    depthwise, shift = acl.fuse_batch_normalization(w.T, None, mean, variance, gamma, axis=-1)
    np.testing.assert_allclose(depthwise, fused.T, 1e-6)
    np.testing.assert_allclose(shift, -mean * gamma / np.sqrt(variance + 1e-3), 1e-6)
