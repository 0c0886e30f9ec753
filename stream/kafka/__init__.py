"""Kafka infrastructure: connections, security, topics, record validation and dead letters."""
