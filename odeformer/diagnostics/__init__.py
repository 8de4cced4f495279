"""Measuring a model: gradient checks, solver sweeps and plots."""
