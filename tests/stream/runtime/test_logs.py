"""Log formatting and the masking of secrets."""

import json
import subprocess
import sys

PROGRAM = """
import logging, sys
from volstream.stream.runtime.logs import configure_logging
configure_logging(json_logs=sys.argv[1] == "json")
logging.getLogger("httpx").info("library info")
logging.getLogger("volstream.test").info("symbol %s", 'A"B')
urls = "rediss://me:hun@ter2@host:1/0 and https://host/cores?ticker=SPX&token=" + "hunter2&fields=a"
try:
    raise OSError(urls)
except OSError:
    logging.getLogger("library").exception("failed")
"""


def capture_log(log_format):
    return subprocess.run([sys.executable, "-c", PROGRAM, log_format], capture_output=True, text=True).stderr


def test_json_logs_have_one_object_per_line_including_tracebacks():
    first, second = map(json.loads, capture_log("json").splitlines())
    assert first.pop("time").endswith("Z")
    assert first == {"level": "info", "logger": "volstream.test", "message": 'symbol A"B'}
    assert "Traceback" in second["message"]


def test_url_secrets_are_masked_in_library_tracebacks():
    log = capture_log("text")
    assert "rediss://***@host:1/0 and https://host/cores?ticker=SPX&token=***&fields=a" in log
    assert "library info" not in log
