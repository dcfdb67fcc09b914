"""Every message and file that crosses a process boundary. Standard library only, and Python 3.9."""
