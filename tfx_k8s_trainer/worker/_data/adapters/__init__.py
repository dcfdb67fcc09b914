"""Hands a rank's batches to JAX, TensorFlow or PyTorch. Runs in a rank; `api` imports an adapter on first use."""
