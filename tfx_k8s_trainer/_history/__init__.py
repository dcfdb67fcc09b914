"""What happened in a run: its record, its goodput, the explanation of its end, and the report.

This code runs in the driver, and in the command line when that reads a run folder.
"""
