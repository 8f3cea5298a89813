"""Schedules for NEON, and for any other CPU that LLVM knows."""
