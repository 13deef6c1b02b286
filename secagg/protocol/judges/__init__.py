"""Who sees the sketches and decides whose updates are accepted.

A new judge extends `interface.Judge`, and gets a line in `catalogue.py`. `Plan.judge` says
which judge a plan has.
"""
