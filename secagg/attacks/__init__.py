"""Simulated attackers and faults, for testing a filter.

An attack is a function in `basic` or `adaptive`, listed in `adversary.ATTACKS`. `cheats` break the
protocol itself, `faults` make sites drop out, and `mods` adds all of them to a ClientApp.
"""
