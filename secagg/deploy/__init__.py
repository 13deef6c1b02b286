"""A federation of real processes, on Flower's SuperLink and SuperNodes."""
