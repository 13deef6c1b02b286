"""What is kept on disk: safe writes, the stores, a party's folder, and model files."""
