"""The long-running processes of a deployment, and the commands that look after them."""
