"""Real storage for tests and benchmarks: a GCS emulator, Cloud Storage FUSE, an S3 server and a mount that can fail.

All of it runs in a `Sandbox`, which has no route out and leaves no process or mount behind.
"""
