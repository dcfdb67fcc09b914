"""Training data, from files to each rank's share of a batch. Only api.py and options.py load without NumPy."""
