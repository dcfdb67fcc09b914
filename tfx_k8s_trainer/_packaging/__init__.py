"""Packs what travels to the workers: the user's code, without importing it, and the bundle of this package."""
