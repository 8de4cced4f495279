"""How problems and their answers are written, and their cells as ids."""
