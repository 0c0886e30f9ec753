"""Contracts and infrastructure shared by all stages: schemas, calendars, Kafka, JIT compilation, settings."""
