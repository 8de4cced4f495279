"""`Task` and `RoundTask`, with their optimisers, callbacks and loaders."""
