"""A training run: its config, task, round loop and results."""
