"""The Kubernetes backend: workers are the pods of Indexed Jobs. It runs in the driver and in the command line."""
