"""The `acl-tvm` command."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

from acl_tvm.cli.arguments import parse
from acl_tvm.errors import Error


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0, 1 if a check failed, or 2 for bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack the letters of a name
    options = parse(sys.argv[1:] if argv is None else argv)
    command = importlib.import_module(f"{__name__}.{options.command}")  # each loads only what it needs
    try:
        return int(command.main(options))
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Error, OSError) as error:
        named = isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}"
        print(f"acl-tvm: {named or error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
