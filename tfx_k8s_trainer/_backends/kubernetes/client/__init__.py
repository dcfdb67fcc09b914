"""The client of the Kubernetes API server: credentials, requests, watches and logs.

It runs in the driver and in the command line. Workers never call the API server.
"""
