"""Logging to standard error, as text or as one JSON object per message."""

import json
import logging
import re
from datetime import UTC, datetime

# Libraries quote URLs in their errors, and a URL may hold a password or a vendor's token.
_URL_SECRET = re.compile(r"(?<=://)[^\s/]*(?=@)|(?<=[?&]token=)[^\s&'\"]+|(?<=[?&]password=)[^\s&'\"]+")


class _Formatter(logging.Formatter):
    """Formats a log record as text or JSON, and masks the secrets in URLs."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {
            "time": time.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _URL_SECRET.sub("***", super().format(record)),
        }
        return json.dumps(fields) if self._as_json else "{time} {level} {logger}: {message}".format(**fields)


def configure_logging(json_logs: bool = False) -> None:
    """Log volstream's messages at level INFO and above, and other libraries' at WARNING and above."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(json_logs))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("volstream").setLevel(logging.INFO)
