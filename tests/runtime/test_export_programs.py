"""Exports of programs that the compiler built."""

import subprocess
import sys

import numpy as np
import pytest

import acl_tvm as acl

A, B, C = np.random.default_rng(0).integers(-3, 4, (3, 37, 37)).astype("float32")


def two_layers(x):
    hidden = acl.gemm(x, B, activation="relu")
    return hidden, acl.gemm(acl.gemm(hidden, C), x)


@pytest.mark.parametrize("target", ["host", "opencl"])
def test_a_loaded_export_is_called_like_its_program(tmp_path, target):
    acl.build(two_layers, acl.Spec(A.shape), target=target).export(tmp_path)
    loaded, hidden = acl.load(tmp_path), np.maximum(A @ B, 0)
    np.testing.assert_array_equal(loaded(np.asfortranarray(A)), (hidden, hidden @ C @ A))
    assert "gemm" in loaded.explain()
    with pytest.raises(acl.Error, match="has shape"):
        loaded(A[1:])


def test_loading_does_not_load_tvm(tmp_path):
    acl.build(acl.gemm, acl.Spec(A.shape), B).export(tmp_path)
    script = (
        "import sys, acl_tvm; f = acl_tvm.load('.'); print(f(*f.random_inputs()).shape, 'tvm' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "(37, 37) False\n"
    )


@pytest.mark.parametrize("target", ["rpi5", "mali-g610"])
def test_one_gemm_is_under_64_kb_beyond_its_weights(tmp_path, target):
    weights = np.ones((384, 1536), "float32")
    acl.build(acl.gemm, acl.Spec((128, 384)), weights, target=target).export(tmp_path, name="layer")
    for library in ("liblayer.so", "liblayer.a"):
        assert 0 < (tmp_path / library).stat().st_size - weights.nbytes < 64_000
