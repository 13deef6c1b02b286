"""Where a site's examples come from: the shipped images, a table, or a user's own task.

A trainer reads all three through `sources.DataSource`.
"""
