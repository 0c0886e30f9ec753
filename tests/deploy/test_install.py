"""Creation of the virtual environment, and installation with uv or pip."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import install
import pytest

ROOT = Path(__file__).resolve().parents[2]
REQUIRED_VERSION = (ROOT / ".python-version").read_text().strip()


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def checkout(tmp_path):
    """A checkout whose PATH has shell utilities and a failing shim, but no Python."""
    (tmp_path / "deploy").mkdir()
    for name in ("deploy/create_venv.sh", ".python-version"):
        shutil.copy(ROOT / name, tmp_path / name)
    write_script(tmp_path / f"shims/python{REQUIRED_VERSION}", "exit 127")
    for name in ("cat", "dirname", "sed", "tr"):
        (tmp_path / "shims" / name).symlink_to(shutil.which(name))
    return tmp_path


def create_venv(checkout, **variables):
    environment = {"PATH": f"{checkout}/shims:{checkout}/bin", "HOME": str(checkout), **variables}
    command = ["/bin/sh", checkout / "deploy/create_venv.sh"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.skipif(not sys.version.startswith(f"{REQUIRED_VERSION}."), reason="needs the Python in .python-version")
def test_a_stale_venv_is_recreated_once_despite_a_failing_shim(checkout):
    write_script(checkout / "bin/python3", f'exec "{os.path.realpath(sys.executable)}" "$@"')
    write_script(checkout / ".venv/bin/python", "exit 1")
    (marker := checkout / ".venv/installed").touch()
    assert "Recreating .venv" in create_venv(checkout).stdout
    assert not marker.exists()
    marker.touch()
    assert create_venv(checkout).returncode == 0
    assert marker.exists()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, f"Python {REQUIRED_VERSION} was not found"), ({"PYTHON": "missing"}, "PYTHON=missing does not run")],
)
def test_a_missing_interpreter_is_reported_and_the_venv_is_kept(checkout, variables, expected):
    write_script(checkout / ".venv/bin/python", "exit 1")
    result = create_venv(checkout, **variables)
    assert result.returncode == 1
    assert expected in result.stderr
    assert (checkout / ".venv/bin/python").exists()


def test_pip_settings_are_translated_in_order_of_precedence():
    settings = install.parse_pip_settings(
        ":env:.index-url='http://127.0.0.1/env'\n"
        "download.no-index='true'\n"
        "global.cert='/ca.pem'\n"
        "global.find-links='\\n/first\\n/second'\n"
        "global.index-url='http://127.0.0.1/global'\n"
        "global.progress-bar='off'\n"
    )
    environment = install.build_uv_environment(settings, {"REQUESTS_CA_BUNDLE": "/other.pem"})
    assert environment["UV_DEFAULT_INDEX"] == "http://127.0.0.1/env"
    assert environment["SSL_CERT_FILE"] == "/ca.pem"
    assert environment["UV_FIND_LINKS"] == "/first,/second"


@pytest.mark.parametrize("name", ["no-index", "proxy", "client-cert", "trusted-host"])
def test_an_untranslated_pip_setting_disables_uv(name):
    assert install.build_uv_environment({name: "value"}, {}) is None


def test_pip_installs_when_uv_fails(monkeypatch):
    commands = []

    def record_command(command, **options):
        commands.append(command)
        return int(command[2] == "uv")

    monkeypatch.setattr(subprocess, "check_output", lambda command, **options: "")
    monkeypatch.setattr(subprocess, "call", record_command)
    monkeypatch.setattr(install, "find_spec", lambda name: name)
    assert install.install_requirement(".[dev]") == 0
    assert [(command[2], command[-1]) for command in commands] == [("pip", "uv"), ("uv", ".[dev]"), ("pip", ".[dev]")]
