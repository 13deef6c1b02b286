"""Models and uploads, which travel beside Flower's messages and resume where they broke."""
