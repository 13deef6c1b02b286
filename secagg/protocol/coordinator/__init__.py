"""The coordinator's side of the protocol."""
