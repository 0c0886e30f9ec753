"""Decoding of files into cells, numbers and timestamps, independent of what the columns mean."""
