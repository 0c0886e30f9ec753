"""The Kafka worker: its poll loop, partition ownership, checkpoints, retries and lag monitoring."""
