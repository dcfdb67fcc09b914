"""Random faults at random moments, put into real runs. `python -m benchmarks.chaos --help` says how."""
