from acl_tvm.schedules.cpu.elementwise import Elementwise
from acl_tvm.schedules.registry import register

for family in ("convolution", "depthwise"):
    register(type("Naive", (Elementwise,), {"family": family, "cost": lambda *_: 1e30}))
