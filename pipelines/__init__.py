"""Pipelines that connect producers to the engine or to Kafka in one process."""
