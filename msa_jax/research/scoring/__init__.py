"""`research.score_by_layers`: scores prompts with a model that the device cannot hold. Start at `run`."""
