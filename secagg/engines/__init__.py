"""The ways to carry out a run on one machine."""
