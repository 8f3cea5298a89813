"""Tests schedules: on the edges of their own blocks, behind guard pages, against the definitions in float64."""

from acl_tvm.harness.cases import Case
from acl_tvm.harness.checking import Outcome, Result, assert_correct, check, judge, reach, schedules_of, select

__all__ = ["Case", "Outcome", "Result", "assert_correct", "check", "judge", "reach", "schedules_of", "select"]
