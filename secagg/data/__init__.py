"""Where examples come from: the shipped images, tables, and each site's share of them."""
