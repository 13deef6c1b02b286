"""Simulated attackers and faults, for testing a filter."""
