"""The command line. Slow imports belong inside the command that needs them."""
