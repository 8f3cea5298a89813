"""Tables on the terminal, and files that a command writes."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from acl_tvm.errors import Error


def table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. A header that starts with ">" is that of a right-aligned column."""
    columns = [
        Column(h.lstrip(">"), justify="right" if h[:1] == ">" else "left", overflow="fold") for h in headers
    ]
    grid = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        grid.add_row(*map(str, row))
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 240)
    console.print(title, style="bold")
    console.print(grid)
    console.print()


def check_writable(*files: Path | None) -> None:
    """Refuse a bad destination before the long work, not after it."""
    for file in filter(None, files):
        if file.is_dir() or not file.absolute().parent.is_dir():
            raise Error(f"cannot write {file}: it must be a file's name, in a folder that exists")
