"""Hand-written schedules: cpu/ and opencl/, by operator family."""

import importlib
import pkgutil
from collections.abc import Callable
from functools import cache

from acl_tvm.schedules.nest import Nest
from acl_tvm.schedules.registry import Job


@cache
def backend(name: str) -> Callable[[Job], Nest]:
    """Register the schedules of every file in a back end's folder, and return what makes its loop nests."""
    package = importlib.import_module(f"{__name__}.{name}")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    return importlib.import_module(f"{package.__name__}.nest").nest_for
