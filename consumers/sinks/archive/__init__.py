"""The Parquet archive of every published record."""
