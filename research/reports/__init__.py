"""Text tables, charts and result files that backtests and evaluations share."""
