"""Reading a table as people save it: CSV, Parquet or NumPy."""
