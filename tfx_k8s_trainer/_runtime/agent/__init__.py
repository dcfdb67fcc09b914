"""A worker's first process. It starts and watches the ranks, and speaks for them to the coordinator."""
