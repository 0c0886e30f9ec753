"""The web page that shows forecasts as they are published."""

from .server import serve_in_background
from .sources import MemoryRecordSource, RedisRecordSource

__all__ = ["MemoryRecordSource", "RedisRecordSource", "serve_in_background"]
