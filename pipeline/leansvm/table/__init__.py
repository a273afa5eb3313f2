"""CSV and Parquet tables: their columns, and their reading and writing in chunks."""
