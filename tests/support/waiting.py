"""Bounded polling for tests."""

from dev.cluster.waiting import wait_for

__all__ = ["wait_for"]
