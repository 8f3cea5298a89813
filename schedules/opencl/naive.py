from acl_tvm.schedules.opencl.elementwise import Elementwise
from acl_tvm.schedules.registry import register

for family in ("product", "convolution", "depthwise"):
    register(type("Naive", (Elementwise,), {"family": family, "cost": lambda *_: 1e30}))
