"""A thread in worker 0's agent. It gathers the agents, runs the attempts and commits the result."""
