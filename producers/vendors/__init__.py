"""Adapters of Yahoo, Massive, Tradier and ORATS, and their shared HTTP client, rate limiter and poller."""
