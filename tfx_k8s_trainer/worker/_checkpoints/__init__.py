"""Checkpoints of a group, in each framework's own format."""
