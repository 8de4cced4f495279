"""A gradient mode is a class that says what surrounds an evaluation, and what follows a segment."""
