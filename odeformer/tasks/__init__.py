"""The built-in tasks, a folder each. `table.py` lists them."""
