"""The protocol between the coordinator and the referee, carried over gRPC."""
