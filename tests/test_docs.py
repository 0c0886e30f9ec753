"""The documentation's links resolve, its flags exist, and its examples run."""

import re
import shlex
import sys

import pytest
import typer
from support.command_process import CommandProcess
from test_layers import ROOT

from volstream.cli.app import build_app

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def read_prose(page):
    return FENCE.sub("", page.read_text())


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {"", *(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


def collect_flags(command):
    flags = {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}
    return flags.union(*map(collect_flags, getattr(command, "commands", {}).values()))


def test_documented_flags_match_the_cli():
    text = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    third_party_flags = {"--build", "--from-env-file", "--from-file", "--profile", "--scale"}
    documented_flags = set(re.findall(r"--[a-z][a-z-]+", text)) - third_party_flags - {"--help"}
    assert documented_flags == collect_flags(typer.main.get_command(build_app()))


@pytest.mark.parametrize("name", ["models.md", "reference.md"])
def test_python_examples_run(name, tmp_path):
    [code] = [code for language, code in FENCE.findall((ROOT / "docs" / name).read_text()) if language == "python"]
    assert CommandProcess(tmp_path, sys.executable, "-c", code).wait_for_exit().strip()


def test_tutorials_run(tmp_path, kafka_address, redis_url, namespace):
    """Uses the test's own servers. Commands that run until stopped, or call a vendor, are tested elsewhere."""
    text = (ROOT / "docs/tutorials.md").read_text().replace("tutorial", namespace)
    text = text.replace("Client(", f"Client({redis_url!r}, ").replace("redis-cli", f"redis-cli -u {redis_url}")
    servers, output = {"VOLSTREAM_KAFKA": kafka_address, "VOLSTREAM_REDIS": redis_url}, ""
    for language, code in FENCE.findall(text):
        steps = [[sys.executable, "-c", code]] if language == "python" else map(shlex.split, code.splitlines())
        for args in steps:
            if not {"make", "--watch", "live"} & set(args):
                output += CommandProcess(tmp_path, *args, **servers).wait_for_exit()
    assert '"symbol":"SIM"' in output
    assert (tmp_path / "backtest/report.html").exists()
