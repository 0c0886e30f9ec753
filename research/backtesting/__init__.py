"""Walk-forward backtests. A package named `backtest` would shadow the function `research.backtest`."""
