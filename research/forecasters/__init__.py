"""Backtest models. A forecaster maps a `WalkForward` to one forecast per row."""
