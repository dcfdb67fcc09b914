"""Injects random faults into real runs on the test cluster. `python -m benchmarks.chaos --help` says how.

`program/` runs in the ranks, and the rest in that command's process.
"""
