"""What more than one of the agent, the coordinator and the ranks use."""
