"""Keeps import strings such as `secagg_clients.attacks:scale` in configs and plans working."""

from secagg.attacks.basic import *  # noqa: F403
