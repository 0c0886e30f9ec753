"""Exceptions for failed vendor requests."""

from ...stream.errors import VolstreamError


class VendorError(VolstreamError):
    """A vendor request failed, and may succeed if retried."""


class RateLimitedError(VendorError):
    """The vendor's rate limit was exceeded. No request should be made for `retry_after` seconds."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class EmptyResponseError(VendorError):
    """The vendor responded, but has no rows for the requested period."""


class RefusedError(VendorError):
    """A retry is unlikely to succeed: the token, the plan, the symbol or its calendar is wrong."""


class NotFoundError(RefusedError):
    """The vendor has no data for the requested symbol or path."""
