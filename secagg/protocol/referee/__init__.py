"""The referee's side of the protocol."""
