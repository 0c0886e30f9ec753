"""Benchmarks of volstream against baseline implementations. Run one with `python -m benchmarks.NAME`."""

import sys
from pathlib import Path

# Benchmarks start their servers with deploy/services.py, and their browser with deploy/chromium.py.
sys.path.append(str(Path(__file__).parents[1] / "deploy"))
