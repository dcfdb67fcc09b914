"""Training data, from files to each rank's share of a batch. Only api, options and files load without NumPy."""
