"""Workers as processes on this machine, running the same agent as a pod does."""
