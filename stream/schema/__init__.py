"""Schemas of events, forecast records and book records, as structs, batches and Arrow tables."""
