"""Rules that accept or reject sites: pure functions of their sketches."""
