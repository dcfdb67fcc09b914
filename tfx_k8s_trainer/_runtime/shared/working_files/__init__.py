"""Keeps what the user's code writes in its working folder, or beside itself, from going with the worker.

`scan` finds those files. `store` copies them to the run folder while training goes on, and back to a worker that takes
another's place. `keeper` does that for the agent, and `publishing` puts them in the output for the coordinator.
"""
