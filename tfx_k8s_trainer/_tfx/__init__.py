"""Translates between TFX and a plan."""
