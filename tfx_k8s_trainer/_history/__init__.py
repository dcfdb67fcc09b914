"""What happened in a run: its record, its goodput, the explanation of its end, and the report."""
