"""What a run is and has seen: its folder, its config, and training and scoring it."""
