"""Runnable pipelines. Their training modules are TFX's own, or in examples/."""
