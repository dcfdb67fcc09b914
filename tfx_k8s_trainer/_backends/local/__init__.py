"""The local backend: workers are processes on this machine, with the same agent as a pod. It runs in the driver."""
