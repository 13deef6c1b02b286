"""Runnable experiments. Installed as secagg_configs."""
