"""What the measures share: rounds, tables, and the ways to run one workload."""
