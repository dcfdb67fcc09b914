"""Indexes and decoded blocks, which the workers build once and share through storage."""
