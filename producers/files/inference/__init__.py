"""Inference of a table's column roles, bar length, bar label and trading calendar."""
