"""Stand-ins for a pipeline server, which run the commands of a compiled pipeline as real pods."""
