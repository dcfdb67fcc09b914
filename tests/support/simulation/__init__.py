"""The real supervisor and the real hub decisions, among simulated pods, ranks, storage and time."""
