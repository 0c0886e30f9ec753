"""Publishing to the events topic, and reading offset ranges of any topic."""
