"""All that we use of Flower's private deployment API. tests/services notices when it changes."""
