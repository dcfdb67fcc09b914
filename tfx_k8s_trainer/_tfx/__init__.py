"""Translates between TFX and the engine."""
