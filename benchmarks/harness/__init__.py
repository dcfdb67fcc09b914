"""What the measures share: repeated rounds, tables, and the ways to run one workload.

It runs in the benchmarks' process, and in the children that `child` starts.
"""
