"""Builds `.venv` from the lock. It runs on the machine's own Python, so it uses only the standard library."""
