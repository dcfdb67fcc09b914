"""Runnable pipelines. Their training modules are in examples/."""
