"""Readers of event files, daily bars, volatility indexes, ORATS history and positions."""
