"""What f(t, X) computes: attention, blocks and weights over time. Nothing here solves."""
