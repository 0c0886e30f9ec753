"""Readers of tapes and of their side files.

`formats` decodes bytes into cells, `inference` determines what the columns and timestamps mean, and `loader`
parses rows into the `spool`. `price_tape` applies `validation` and merges each symbol's rows, and `reader`
converts them to events, interleaved with those of `side_files`.
"""
