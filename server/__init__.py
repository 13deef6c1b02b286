"""What the coordinator's side runs. Installed as secagg_server."""
