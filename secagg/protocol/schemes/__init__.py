"""The ways to hide updates and open their sum.

A new scheme extends `interface.Scheme`, and gets a line in `traits.py` and one in `catalogue.py`.
"""
