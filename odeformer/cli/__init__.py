"""The `odeformer` command."""
