"""Every use of a private name of torch. `tests/test_internals.py` fails clearly when one moves."""
