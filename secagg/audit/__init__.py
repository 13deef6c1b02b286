"""A run's audit log, the sites' receipts, and the verifier of both."""
