"""Kernels whose steps come in order give one result, however their work is shared out."""

import numpy as np
import pytest

import acl_tvm as acl


def serial_kernels(x, w, rows, boxes):
    """One of each kernel that reads back what it wrote."""
    h, c = acl.lstm(x, w, w)
    scores = acl.reshape(h, (4, -1))
    chosen = acl.non_max_suppression(boxes, acl.slice(scores, 0, 40, axes=1), 9)
    return acl.scatter(c, rows, c, function="add"), acl.top_k(scores, 7)[1], chosen


SERIAL = acl.Spec((4, 6, 40)), acl.Spec((160, 40)), np.int32([[1], [5], [1], [0], [9], [-1]]), acl.Spec((40, 4))


@pytest.mark.parametrize(
    "settings",
    [{"threads": 3}, pytest.param({"target": "mali-g610", "device": "oclgrind"}, marks=pytest.mark.wide)],
    ids=["threads", "oclgrind"],
)
def test_serial_kernels_have_no_races(settings):
    alone = acl.build(serial_kernels, *SERIAL, threads=1)
    shared = acl.build(serial_kernels, *SERIAL, **settings)
    inputs = [x / 4 for x in alone.random_inputs()]
    for ours, theirs in zip(alone(*inputs), shared(*inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
