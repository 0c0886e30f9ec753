"""Loss functions, model comparison tests and VaR backtests."""
