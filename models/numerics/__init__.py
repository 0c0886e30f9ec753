"""The filters, recursions and vector arithmetic that the models use."""
