"""The programs and jars that the local servers and the tests need besides Python packages.

`python deploy/prerequisites.py` fetches Kafka and, as root on Debian, installs the missing programs.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock

SERVICES_DIRECTORY = Path(__file__).resolve().parents[1] / ".services"
KAFKA_POM = Path(__file__).resolve().parent / "kafka" / "pom.xml"

DEBIAN_PACKAGES = {
    "java": "default-jre-headless",
    "mvn": "maven",
    "redis-server": "redis-server",
    "redis-cli": "redis-tools",
    "prometheus": "prometheus",
    "promtool": "prometheus",
    "chromium": "chromium",
    "git": "git",
    "openssl": "openssl",
    "docker-compose": "docker-compose",
}


class ServiceError(Exception):
    """A server cannot be fetched, started or stopped."""


class MissingProgramError(ServiceError):
    """A required program is not on the PATH."""


def find_program(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise MissingProgramError(f"{name} is not installed (on Debian: apt-get install {DEBIAN_PACKAGES[name]})")


def install_missing_programs(programs: Iterable[str]) -> None:
    """Install the programs if this is root on Debian; otherwise do nothing."""
    packages = sorted({DEBIAN_PACKAGES[name] for name in programs if not shutil.which(name)})
    if packages and os.geteuid() == 0 and Path("/etc/debian_version").exists():
        # SYSTEMD_OFFLINE stops systemd from starting the packages' own servers, which would occupy the ports.
        environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive", "SYSTEMD_OFFLINE": "1"}
        for action in (["update"], ["install", "--yes", "--no-install-recommends", *packages]):
            subprocess.run(["apt-get", "-qq", *action], env=environment, check=True)


def fetch_kafka_jars() -> Path:
    """Return the directory of Kafka's jars, which Maven downloads on first use."""
    directory = SERVICES_DIRECTORY / f"jars-{hashlib.sha256(KAFKA_POM.read_bytes()).hexdigest()[:12]}"
    SERVICES_DIRECTORY.mkdir(exist_ok=True)
    with FileLock(SERVICES_DIRECTORY / "jars.lock"):
        if not directory.exists():
            _fetch_jars(directory)
    return directory


def _fetch_jars(directory: Path) -> None:
    maven = [find_program("mvn"), "--batch-mode", "--quiet", "--file", KAFKA_POM]
    print("Fetching Kafka with Maven (once)", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=SERVICES_DIRECTORY) as temporary_directory:
        download_directory = Path(temporary_directory, "jars")
        copy_arguments = [
            "dependency:copy-dependencies",
            "-DincludeScope=runtime",
            f"-DoutputDirectory={download_directory}",
        ]
        result = subprocess.run([*maven, *copy_arguments], capture_output=True, text=True)
        if result.returncode:
            raise ServiceError(f"Maven could not fetch Kafka:\n{result.stdout}{result.stderr}")
        download_directory.rename(directory)


def main() -> None:
    install_missing_programs(DEBIAN_PACKAGES)
    for name in DEBIAN_PACKAGES:
        try:
            find_program(name)
        except MissingProgramError as error:
            print(f"{error}; the tests that need it will skip", file=sys.stderr)
    if shutil.which("mvn"):
        fetch_kafka_jars()


if __name__ == "__main__":
    try:
        main()
    except ServiceError as error:
        sys.exit(str(error))
