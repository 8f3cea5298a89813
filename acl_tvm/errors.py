"""The errors that acl_tvm raises."""

from collections.abc import Iterable


class Error(Exception):
    """The base of every error. Its message names the argument, the value and what is accepted."""


def one_of(argument: str, value: object, accepted: Iterable[object]) -> None:
    """Raise unless `value` is among `accepted`."""
    accepted = list(accepted)
    if not any(isinstance(value, type(choice)) and value == choice for choice in accepted):
        raise Error(f"{argument}={value!r} is not one of {', '.join(map(repr, accepted))}")
