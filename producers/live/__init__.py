"""Live 5-minute bars. To add a vendor, subclass `BarSource` and pass it to `--source`."""

from ..vendors.errors import RateLimitedError, RefusedError, VendorError
from ..vendors.source import Bar, BarSource, CorporateAction

__all__ = ["Bar", "BarSource", "CorporateAction", "RateLimitedError", "RefusedError", "VendorError"]
