"""Schedules that are written once, for both back ends."""
