"""Simulated markets whose true volatility, announcements and correlations are known."""

from .market import SimulatedMarket, simulate_market, simulate_markets

__all__ = ["SimulatedMarket", "simulate_market", "simulate_markets"]
