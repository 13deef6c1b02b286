"""Keeps import strings such as `secagg_clients.task:Task` in configs and plans working."""

from secagg.training.task import Task as Task
