"""Training data, from files to each rank's share of a batch.

files -> a source (example_source, parquet_source) -> numbered blocks, perhaps through the cache -> order -> reader.
The order depends on the files and the options alone. The cache and the number of ranks change only the cost.
"""
