"""One training run at the coordinator: its plan, round loop, checkpoints and results."""
