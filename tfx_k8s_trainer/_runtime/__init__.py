"""What runs in a worker: the agent, the hub in worker 0, and the ranks with their warm parents."""
