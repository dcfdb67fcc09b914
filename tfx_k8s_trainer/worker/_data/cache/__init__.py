"""The cache of indexes and decoded blocks. Runs in the ranks, which build it once and share it through storage."""
