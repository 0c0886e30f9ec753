"""The commands, grouped by job. Each parses its options, calls a pipeline or service, and prints."""
