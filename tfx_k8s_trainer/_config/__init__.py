"""Validates and merges training arguments."""
