"""The calls to the referee and to an issuer, carried over gRPC."""
