"""Builds `.venv` from the lock. Standard library only, since it runs before anything is installed."""
