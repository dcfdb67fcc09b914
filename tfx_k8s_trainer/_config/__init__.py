"""Validates and merges training arguments. It runs in the driver, and wherever a pipeline is defined."""
