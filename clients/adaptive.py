"""Keeps import strings such as `secagg_clients.adaptive:on_off` in configs and plans working."""

from secagg.attacks.adaptive import *  # noqa: F403
