"""The `live` pipeline: a vendor feed through the engine in one process, with state saved in SQLite."""
