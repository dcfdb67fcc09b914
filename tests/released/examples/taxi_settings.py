"""What the taxi examples have in common, whatever their framework."""

FEATURES = 50  # the width of the vector that taxi_preprocessing.py makes
HIDDEN_UNITS = 32
LEARNING_RATE = 0.01
BATCH_SIZE = 240  # over all ranks, so their number must divide it
CHECKPOINT_STEPS = 100
