"""The bridge: aggregates a source topic of trades, quotes or bars into 5-minute bars on the events topic."""
