"""All that we use of Flower's private deployment API. tests/deploy notices when it changes."""
