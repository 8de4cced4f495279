"""Learning from measurements over time: forecasts, and a label for each series."""
