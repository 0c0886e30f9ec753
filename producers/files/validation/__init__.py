"""Validation of loaded price series against their trading calendar and against each other."""
