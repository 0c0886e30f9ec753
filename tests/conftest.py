"""Fixtures for real servers and data. A test that lacks one skips with an installation hint, or fails under CI."""

import os
import uuid
from pathlib import Path

import pytest
import services
from prerequisites import MissingProgramError, find_program

UNDER_CI = os.environ.get("CI", "").lower() not in ("", "0", "false")
MARKS_BY_FIXTURE = {"kafka_address": "services", "redis_url": "services", "data_directory": "data"}


@pytest.fixture(scope="session")
def require_program():
    """A function that returns a program's path, or skips the test. `services.Server.start` does this itself."""
    return find_program


@pytest.fixture(scope="session")
def data_directory():
    directory = os.environ.get("VOLSTREAM_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("set VOLSTREAM_DATA to the directory of real tapes")
    return Path(directory)


@pytest.fixture(scope="session")
def kafka_address(tmp_path_factory):
    """The address of a shared broker. A test that stops or kills a broker starts its own `services.Kafka`."""
    with services.Kafka(tmp_path_factory.mktemp("kafka")) as server:
        yield server.address


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    with services.Redis(tmp_path_factory.mktemp("redis"), settings={"appendonly": "no"}) as server:
        yield server.url


@pytest.fixture
def namespace():
    """A unique namespace, which isolates a test's topics, consumer group and keys on the shared servers."""
    return f"test-{uuid.uuid4().hex[:12]}"


def pytest_itemcollected(item):
    for fixture in MARKS_BY_FIXTURE.keys() & set(item.fixturenames):
        item.add_marker(MARKS_BY_FIXTURE[fixture])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.excinfo and call.excinfo.errisinstance(MissingProgramError):
        report.outcome, report.longrepr = ("skipped", (str(item.path), item.location[1], str(call.excinfo.value)))
    return _fail_skip_under_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_skip_under_ci((yield))


def _fail_skip_under_ci(report):
    if UNDER_CI and report.skipped and not hasattr(report, "wasxfail"):
        *_, reason = report.longrepr
        report.outcome, report.longrepr = "failed", f"no test may skip under CI: {reason}"
    return report
