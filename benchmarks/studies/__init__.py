"""Studies of the model families. Each prints the Markdown tables of README.md."""
