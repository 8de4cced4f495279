"""Solving an ODE and differentiating the solve. Nothing here knows about transformers."""
