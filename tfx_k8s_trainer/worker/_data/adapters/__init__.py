"""Hands a rank's batches to JAX, TensorFlow or PyTorch."""
