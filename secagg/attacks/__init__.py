"""Simulated attackers and faults, for testing a filter.

An attack is a function in `basic`, `narrow` or `adaptive`, listed in `adversary.ATTACKS`. `cheats`
break the protocol itself, and `mods` adds both, and sites that drop out, to a ClientApp.
"""
