"""FFT, against NumPy's."""

import numpy as np
import pytest
from operator_cases import case, check, on_every_target, random, share

import acl_tvm as acl


def pairs(z, dtype="float32"):
    return np.stack([z.real, z.imag], -1).astype(dtype)


def signal(*shape):
    return random((*shape, 2)).view("complex64")[..., 0]


@on_every_target
def test_fft(target, wide):
    long = signal(2, 512)
    odd = signal(2, 105, 3)
    prime = signal(37)
    image = random((6, 16))
    small = signal(3, 8)
    cases = [
        case(acl.fft, pairs(long), gives=pairs(np.fft.fft(long)), within=2e-5),
        case(acl.fft, pairs(odd), axis=1, inverse=True, gives=pairs(np.fft.ifft(odd, axis=1))),
        case(acl.fft2, image, real=True, gives=pairs(np.fft.fft2(image)), within=1e-5),
        case(acl.fft, pairs(prime), gives=pairs(np.fft.fft(prime)), within=1e-5),
        case(
            acl.fft2,
            pairs(small, "float16"),
            inverse=True,
            real=True,
            gives=np.fft.ifft2(small).real.astype("float16"),
        ),
        case(acl.fft, pairs(long[:, :1]), gives=pairs(long[:, :1])),
    ]
    check(share(cases, target, wide), target)


@pytest.mark.wide
@pytest.mark.parametrize("length", [*range(2, 34), 60, 429, 928, 97, 1000, 4096, 10007])
def test_any_length(length):
    z = signal(3, length)
    np.testing.assert_allclose(acl.fft(z), np.fft.fft(z), atol=3e-6 * length**0.5)


def test_complex_arrays_come_back_complex():
    z = signal(4, 6).T
    spectrum = acl.fft(z)
    assert spectrum.dtype == np.complex64
    np.testing.assert_allclose(spectrum, np.fft.fft(z), atol=1e-5)


def test_a_real_signal_must_be_announced():
    with pytest.raises(acl.Error, match="pass real=True"):
        acl.fft(random(8))
