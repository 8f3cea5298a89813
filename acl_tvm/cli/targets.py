"""`acl-tvm targets`"""

from argparse import Namespace

from acl_tvm import targets
from acl_tvm.cli.output import table
from acl_tvm.errors import Error


def main(options: Namespace) -> int:
    if options.name:
        print(targets.to_toml(targets.load(options.name)), end="")
    else:
        table("Targets", ["name", "back end", "what it is", "features"], map(_row, targets.names()))
    return 0


def _row(name: str) -> list[str]:
    try:
        target = targets.load(name)
    except Error as error:
        return [name, "", f"not available: {error}", ""]
    features = target.gpu.family if target.gpu else " ".join(sorted(target.cpu.features))
    return [name, target.backend, target.summary, features]
