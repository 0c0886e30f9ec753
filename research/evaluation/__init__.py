"""Evaluation of published forecasts and VaR against realized outcomes."""
