"""Code that runs in more than one of the agent, the coordinator and the ranks."""
