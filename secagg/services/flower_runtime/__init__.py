"""All that a deployment uses of Flower's internals. docs/flower.md says why each use stays."""
