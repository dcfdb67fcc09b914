"""The driver: finds a run, owns it, supervises its workers and publishes its result.

It runs in the caller's process: TFX's executor, `run()` or the command line. It knows nothing of TFX or of models.
Start reading at `run.py`.
"""
