"""The protocol, carried in Flower's messages."""
