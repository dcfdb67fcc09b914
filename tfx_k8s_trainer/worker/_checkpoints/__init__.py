"""Checkpoints of a group, in each framework's own format. This code runs in the ranks."""
