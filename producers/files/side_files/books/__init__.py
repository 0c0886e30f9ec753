"""The stages of `read_books`: columns and their units, rows, instruments and amounts."""
