"""Importing the schedules that both back ends share registers them."""

from acl_tvm.schedules.portable import recurrence, scatter, selection, sharing  # noqa: F401
