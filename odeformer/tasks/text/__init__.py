"""The tasks on text, and what they share."""
