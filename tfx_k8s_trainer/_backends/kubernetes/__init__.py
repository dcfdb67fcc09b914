"""Workers as the pods of Indexed Jobs."""
