"""One callback for each library that owns the training loop. They run in a rank."""
