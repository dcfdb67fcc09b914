"""Training data, from files to each rank's share of a batch. It runs in a rank, or in its DataLoader's workers.

files -> a source (in formats/) -> numbered blocks, perhaps through cache/ -> order -> reader -> adapters/.
The order depends on the files and the options alone. The cache and the number of ranks change only the cost.
"""
