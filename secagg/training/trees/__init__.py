"""Gradient-boosted trees, from one secure sum of histograms for each boosting round.

A tree needs a sum for each of its levels. So several trees grow at once, each a level behind the
last, and every round finishes one of them. `forest` holds the trees, `histograms` is what a site
sums, `growth` is what the coordinator makes of the sum, and `trainer` joins them to a run.
"""
