"""A training process, and the fork server that it comes from. Both talk only to their agent."""
