"""The engines that carry out a run."""
