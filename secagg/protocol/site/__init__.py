"""A site's side of the protocol."""
