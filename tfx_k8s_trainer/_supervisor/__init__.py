"""Observes, decides and acts, attempt by attempt."""
