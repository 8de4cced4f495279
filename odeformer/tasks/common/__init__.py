"""What the built-in tasks share."""
