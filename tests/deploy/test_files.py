"""Each file in deploy/ passes the validator for its format."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import yaml
from forecast_schema import SCHEMA_FILE, build_forecast_schema

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def run_command(*command):
    result = subprocess.run(command, cwd=DEPLOY, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_every_alert_rule_is_tested_and_documented(require_program):
    run_command(require_program("promtool"), "check", "config", "prometheus/prometheus.yml")
    run_command("promtool", "test", "rules", "prometheus/alerts_test.yml")
    groups = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"]
    tests = yaml.safe_load((DEPLOY / "prometheus/alerts_test.yml").read_text())["tests"]
    tested_alerts = {case["alertname"] for test in tests for case in test["alert_rule_test"] if "exp_alerts" in case}
    assert tested_alerts == {rule["alert"] for group in groups for rule in group["rules"]}
    assert all(f"`{name}`" in (ROOT / "docs/alerts.md").read_text() for name in tested_alerts)


def test_compose_is_valid_and_publishes_on_loopback_only(require_program):
    run_command(require_program("docker-compose"), "--file", "compose.yaml", "config", "--quiet")
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"].values()
    ports = [port for service in services for port in service.get("ports", [])]
    assert {port.partition(":")[0] for port in ports} == {"127.0.0.1"}
    sources = [volume.partition(":")[0] for service in services for volume in service.get("volumes", [])]
    assert all((DEPLOY / source).exists() for source in sources if source.startswith("."))


def test_kubernetes_manifests_are_valid():
    validator = Path(sys.executable).with_name("kubernetes-validate")
    manifests = sorted(DEPLOY.glob("kubernetes/*.yaml"))
    assert run_command(validator, "--strict", *manifests).count("passed for resource") == 5


def test_image_includes_every_package_and_runs_as_non_root():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = {name.split(".")[1] for name in project["tool"]["setuptools"]["packages"] if "." in name}
    lines = (DEPLOY / "Dockerfile.dockerignore").read_text().splitlines()
    included_paths = {line.removeprefix("!") for line in lines if line.startswith("!")}
    assert packages <= included_paths
    assert all((ROOT / name).exists() for name in included_paths)
    assert "\nUSER 10001\n" in (DEPLOY / "Dockerfile").read_text()


def test_forecast_json_schema_is_up_to_date():
    assert json.loads(SCHEMA_FILE.read_text()) == build_forecast_schema(), "run: python deploy/forecast_schema.py"
