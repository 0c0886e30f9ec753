"""Risk measures: return quantiles, the jump test and the volatility cone."""
