"""Measures the driver with a thousand workers, on the real API server with simulated nodes.

`kubelets` runs in a process of its own, and the rest in the benchmarks' process.
"""
