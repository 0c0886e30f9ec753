"""Loads tapes, daily files and ORATS history into a `DailyHistory`."""
