"""The real supervisor and the real rendezvous, among simulated pods, ranks, storage and time."""
