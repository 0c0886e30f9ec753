"""Shared benchmark code: measurement, data sets, servers and baseline implementations."""
