"""The `demo` pipeline: the engine on simulated markets, as an accuracy report or a running session."""
