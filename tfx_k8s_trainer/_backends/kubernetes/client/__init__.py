"""Talks to the Kubernetes API server: credentials, requests, watches and logs."""
