"""The operators: TE definitions with their shape and type rules, by family. They know no target."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any


@cache
def catalogue() -> Mapping[str, Callable[..., Any]]:
    """Return every operator by name. Decorating a function in this folder is enough to publish it."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return importlib.import_module(f"{__name__}.calling").OPERATORS
