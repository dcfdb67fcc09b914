import gc

# Here, so that it also holds in the processes that tests start: a quarter of TFX's import is a search for garbage.
gc.set_threshold(100_000)
