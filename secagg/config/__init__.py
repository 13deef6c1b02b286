"""An experiment's config: its keys, and how a file becomes one."""
