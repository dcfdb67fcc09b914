"""Runs a task on a group of workers, to a delivered result. It knows nothing of TFX or of models."""
