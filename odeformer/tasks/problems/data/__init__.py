"""The data modules of `Reasoning`."""
