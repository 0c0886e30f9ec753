"""Destinations of published records: Redis, a Kafka topic and the Parquet archive."""
