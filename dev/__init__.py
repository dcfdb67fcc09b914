"""The development environment and the test cluster. Not part of the installed package."""
