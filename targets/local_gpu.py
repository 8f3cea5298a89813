"""Describes this machine's OpenCL device."""

from acl_tvm.errors import Error
from acl_tvm.targets.description import Gpu


def local_gpu() -> Gpu:
    try:
        import pyopencl as cl
    except ImportError:
        raise Error("target='opencl' needs pyopencl: pip install pyopencl") from None
    try:
        device = cl.get_platforms()[0].get_devices()[0]
    except (cl.Error, IndexError):
        raise Error("no OpenCL driver was found; install one (on Debian, pocl-opencl-icd)") from None
    image = (device.image2d_max_width, device.image2d_max_height) if device.image_support else (0, 0)
    extensions = frozenset(device.extensions.split())
    return Gpu("generic", extensions, device.max_compute_units, device.max_work_group_size, image)
