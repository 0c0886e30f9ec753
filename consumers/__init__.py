"""Kafka workers with their jobs, sinks and metrics, and the client that reads their results from Redis."""
