"""Reads a table as people save it: CSV, Parquet or NumPy.

Start at `reader`, whose `load_table` gives a file as arrays, or at `schema`, whose `infer_schema`
says what the columns are. Both get a file's rows from `files`, which leaves CSV to `text`, and ask
`cells` what each cell means. Rows come in chunks, so that a large file is never in memory as text.
"""
