"""Prometheus metrics of workers, engines, symbols and books."""
