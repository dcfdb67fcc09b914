"""Translates between TFX and the driver, for `executor` and `_components`.

Part of it runs where the pipeline is defined, and the rest in the driver's process.
"""
