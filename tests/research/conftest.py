"""Shared fixtures of the research tests."""

import pytest
from threadpoolctl import threadpool_limits

from volstream.research.forecasters import modwt_mars


@pytest.fixture(autouse=True, scope="module")
def _limit_cpu_usage():
    """Use one thread and a tenth of the boosting rounds. MARS dominates the run time, and the code path is the same."""
    with threadpool_limits(1), pytest.MonkeyPatch.context() as patch:
        patch.setattr(modwt_mars, "BOOSTING_ROUNDS", 5)
        yield
