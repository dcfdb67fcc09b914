"""Gets the user's code ready to travel, without importing it."""
