"""Joint statistics of a table: a census of quantiles, and then one secure sum of the rest.

`sums` is what a site adds, `description` is the result, `suppression` hides its small counts, and
`trainer` joins them to a run, whose model is the description.
"""
