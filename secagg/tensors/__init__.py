"""Named tensors as one fixed-point vector, and that vector's sketch."""
