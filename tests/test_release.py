"""A wheel and a git URL each install the complete package, which then runs outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.command_process import CommandProcess
from test_layers import ALLOWED, ROOT

from volstream.producers.simulator import simulate_market

PIP_INSTALL = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation"]


def run_command(*args, directory=None):
    result = subprocess.run(args, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def read_package_files(package):
    """Return the bytes of every module and asset in `package`, by relative path."""
    paths = [package / "__init__.py", package / "py.typed"]
    paths += [path for layer in ALLOWED for path in (package / layer).rglob("*")]
    files = [path for path in paths if path.is_file() and "__pycache__" not in path.parts]
    return {path.relative_to(package): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("source") / "volstream"
    shutil.copytree(ROOT, directory, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build"))
    return directory


def test_git_url_installs_every_file(source, tmp_path, require_program):
    git = [require_program("git"), "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for args in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run_command(*git, *args, directory=source)
    run_command(*PIP_INSTALL, "--target", tmp_path, f"git+{source.as_uri()}")
    assert read_package_files(tmp_path / "volstream") == read_package_files(ROOT)


def test_wheel_has_every_file_and_runs_without_writing_to_site_packages(source, tmp_path):
    site, home = tmp_path / "site", tmp_path / "home"
    run_command(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    run_command(*PIP_INSTALL, "--target", site, next(tmp_path.glob("*.whl")))
    assert read_package_files(site / "volstream") == read_package_files(ROOT)

    (home / "models").mkdir(parents=True)
    (home / "models/__init__.py").write_text("raise SystemExit('the wrong models')")
    simulate_market(3).tape().to_csv(home / "tape.csv", index=False)
    installed = set(site.rglob("*"))
    env = {"PYTHONPATH": f"{site}:.", "VOLSTREAM_CACHE": str(tmp_path / "cache")}

    def start_python(*args):
        return CommandProcess(home, sys.executable, "-B", *args, **env)

    module_path = start_python("-c", "import volstream.models; print(volstream.models.__file__)").wait_for_exit()
    assert Path(module_path.strip()).is_relative_to(site)
    command = site / "bin/volstream"
    first_run = start_python(command, "demo").wait_for_exit()
    assert "Compiling" in first_run
    assert "SIMULATED" in first_run
    assert "Compiling" not in start_python(command, "replay", "tape.csv", "--out", "out.csv").wait_for_exit()
    assert len((home / "out.csv").read_text().splitlines()) == 1 + 3 * 78
    with start_python(command, "demo", "--watch", "--port", "0") as server:
        assert server.http_get("/main.js").status_code == server.http_get("/").status_code == 200
    assert set(site.rglob("*")) == installed
