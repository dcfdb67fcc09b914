"""The development environment and the test cluster. They run on a developer's machine, and are not installed."""
