"""The Redis sink: connections, the key schema, record encoding and fenced writes."""
