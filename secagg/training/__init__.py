"""What a site trains: the interface for a kind of model, and the one for PyTorch."""
