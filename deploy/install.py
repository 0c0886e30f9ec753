"""Install an editable requirement, such as `.[dev]`, at the versions in constraints.txt.

uv is faster than pip but does not read pip's configuration, so that is translated into uv's environment
variables. pip does the installation if a setting has no translation, or if uv fails.
"""

import ast
import compileall
import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from importlib.util import find_spec

PIP = [sys.executable, "-m", "pip"]
INSTALL_ARGUMENTS = ["install", "--quiet", "--constraint", "constraints.txt"]

# In ascending order of precedence.
PIP_SECTIONS = ("global", "install", ":env:")
UV_VARIABLE_BY_PIP_SETTING = {
    "cert": "SSL_CERT_FILE",
    "default-timeout": "UV_HTTP_TIMEOUT",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "index-url": "UV_DEFAULT_INDEX",
    "timeout": "UV_HTTP_TIMEOUT",
}
# These affect neither which files are installed nor where they come from.
IGNORED_PIP_SETTINGS = {
    "break-system-packages",
    "cache-dir",
    "disable-pip-version-check",
    "no-cache-dir",
    "progress-bar",
    "require-virtualenv",
    "retries",
    "root-user-action",
}
# About half of the installed source by size.
RARELY_IMPORTED_PATHS = re.compile(r"/site-packages/(.+/tests?|plotly/graph_objs|pygments/lexers)/")


def parse_pip_settings(config_list: str) -> dict[str, str]:
    """Return the settings that apply to `pip install`, given the output of `pip config list`."""
    entries = [line.partition("=") for line in config_list.splitlines()]
    return {
        key.removeprefix(f"{section}."): ast.literal_eval(value)
        for section in PIP_SECTIONS
        for key, _, value in entries
        if key.startswith(f"{section}.")
    }


def build_uv_environment(pip_settings: Mapping[str, str], environment: Mapping[str, str]) -> dict[str, str] | None:
    """Return `environment` with the equivalents of `pip_settings`, or None if a setting has no equivalent."""
    # Like pip, trust the system's certificates and choose among all indexes.
    variables = {"UV_SYSTEM_CERTS": "true", "UV_INDEX_STRATEGY": "unsafe-best-match", **environment}
    if ca_bundle := environment.get("REQUESTS_CA_BUNDLE") or environment.get("CURL_CA_BUNDLE"):
        variables["SSL_CERT_FILE"] = ca_bundle
    for name, value in pip_settings.items():
        if name in UV_VARIABLE_BY_PIP_SETTING:
            separator = "," if name == "find-links" else " "
            variables[UV_VARIABLE_BY_PIP_SETTING[name]] = separator.join(value.split())
        elif name not in IGNORED_PIP_SETTINGS:
            return None
    return variables


def install_with_uv(requirement: str) -> bool:
    """Return whether uv installed `requirement`."""
    config_list = subprocess.check_output([*PIP, "config", "list"], text=True)
    environment = build_uv_environment(parse_pip_settings(config_list), os.environ)
    if environment is None or subprocess.call([*PIP, *INSTALL_ARGUMENTS, "--only-binary=uv", "uv"]):
        return False
    command = [sys.executable, "-m", "uv", "pip", *INSTALL_ARGUMENTS, "--python", sys.executable]
    return subprocess.call([*command, "--editable", requirement], env=environment) == 0


def compile_bytecode() -> None:
    """Byte-compile the installed packages on all cores. A file that fails to compile is skipped."""
    compileall.compile_dir(sysconfig.get_path("purelib"), rx=RARELY_IMPORTED_PATHS, quiet=2, workers=0)


def install_requirement(requirement: str) -> int:
    """Return the installer's exit status."""
    if find_spec("pip") is None:
        subprocess.run([sys.executable, "-m", "ensurepip"], check=True, stdout=subprocess.DEVNULL)
    if install_with_uv(requirement):
        # uv writes no bytecode. Python caches it on first import, unless PYTHONDONTWRITEBYTECODE is set.
        if sys.dont_write_bytecode:
            compile_bytecode()
        return 0
    print("uv failed or does not support this pip configuration; installing with pip.", file=sys.stderr)
    return subprocess.call([*PIP, *INSTALL_ARGUMENTS, "--editable", requirement])


if __name__ == "__main__":
    sys.exit(install_requirement(sys.argv[1]))
