"""Features that the forecasters share: rolling statistics, and their warm-up from daily bars."""
