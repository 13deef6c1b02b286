"""The ServerApp that the coordinator runs in an experiment. Installed as secagg_server."""
