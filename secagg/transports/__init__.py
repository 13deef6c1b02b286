"""How the protocol's messages travel: over Flower to sites, and over gRPC to services."""
