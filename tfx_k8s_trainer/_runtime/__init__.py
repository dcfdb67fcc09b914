"""What runs in a worker: the agent, the coordinator in worker 0, and the ranks with their fork servers."""
