"""Variance time: intraday seasonality, overnight periods and scheduled announcements."""
