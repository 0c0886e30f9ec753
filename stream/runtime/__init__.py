"""Process infrastructure: files, logging, metrics, threads and plug-in loading."""
