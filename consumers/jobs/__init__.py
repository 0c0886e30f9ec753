"""The jobs that a worker runs: events to forecasts, and forecasts to portfolio risk."""
