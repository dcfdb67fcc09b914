"""Packs what is sent to the workers: the user's code, and the bundle of this package. It runs in the driver.

The user's code is read, and not imported.
"""
