"""The commands and settings of the Dockerfile, Compose and Kubernetes, run natively on free ports."""

import json
import re
import shlex
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import httpx
import pandas as pd
import pytest
import services
import yaml
from kafka import KafkaProducer
from support.command_process import CommandProcess
from support.fake_orats import FakeOrats
from support.fake_vendors import TOKEN, FakeMarket, FakeTradier
from support.source_topic import SourceTopic, make_trades

from volstream import Client
from volstream.producers.vendors.poller import Timer

pytestmark = pytest.mark.services
DEPLOY = Path(__file__).parents[2] / "deploy"
# This metric needs more history than the fake vendors serve.
LONG_HISTORY_METRIC = "volstream_volatility_percentile"


class Prometheus(services.Server):
    """The deployed jobs and rules, with `targets` in place of Compose's host names."""

    ready_message = "Server is ready to receive web requests"

    def __init__(self, directory, targets):
        super().__init__(directory)
        self.config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
        self.config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        self.config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in self.config["rule_files"]]
        self.config["scrape_configs"] = [
            {"job_name": job["job_name"], "static_configs": [{"targets": targets[job["job_name"]]}]}
            for job in self.config["scrape_configs"]
        ]

    def prepare_command(self):
        (self.directory / "prometheus.yml").write_text(yaml.safe_dump(self.config))
        options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        return [services.find_program("prometheus"), *options, f"--web.listen-address={self.address}"]

    def call_api(self, path, **parameters):
        reply = httpx.get(f"http://{self.address}/api/v1/{path}", params=parameters, timeout=60).json()
        assert reply["status"] == "success", reply
        return reply["data"]

    def query_values(self, query):
        values = [series["value"][1] for series in self.call_api("query", query=query)["result"]]
        return [float(value) for value in values if value != "NaN"]


class Stack:
    """Runs the deployment files' services as local processes, with local paths and free loopback ports."""

    def __init__(self, directory, resources):
        self.directory, self.resources = directory, resources
        self.ports = {port: services.find_free_port() for port in ("19092", "9092", "9093", "6379", "8050")}
        self.compose = self.load_documents("compose.yaml")[0]["services"]
        self.image_env = self.build_image()

    def load_documents(self, name):
        text = (DEPLOY / name).read_text().replace("/archive", str(self.directory / "archive"))
        text = text.replace(" /books/", f" {DEPLOY}/books/")
        text = re.sub(r"0\.0\.0\.0|(kafka|redis)(?=:\d{4})", "127.0.0.1", text)
        text = re.sub("|".join(self.ports), lambda port: str(self.ports[port[0]]), text)
        return list(yaml.safe_load_all(re.sub(r"\$\{\w+:-(.*?)}", r"\1", text)))

    def build_image(self):
        """Run the Dockerfile's warm-up steps with its ENV variables, and return those variables."""
        dockerfile = (DEPLOY / "Dockerfile").read_text().replace("/home/volstream", str(self.directory))
        variables = dict(re.findall(r"((?:VOLSTREAM|NUMBA)_\w+)=(\S+)", dockerfile))
        for command in re.findall(r"^RUN (\[.*)", dockerfile, re.MULTILINE):
            CommandProcess(self.directory, *json.loads(command), **variables).wait_for_exit()
        return variables

    def list_compiled_files(self):
        return set(Path(self.image_env["VOLSTREAM_CACHE"]).rglob("*.nbc"))

    def start_servers(self):
        properties = {
            name.removeprefix("KAFKA_").lower().replace("_", "."): value
            for name, value in self.compose["kafka"]["environment"].items()
        }
        kafka = services.Kafka(self.directory / "kafka", self.ports["9092"], properties | {"log.dirs": "data"})
        _, *redis_args = self.compose["redis"]["command"]
        settings = {
            name.removeprefix("--"): value for name, value in zip(redis_args[::2], redis_args[1::2], strict=True)
        }
        redis = services.Redis(self.directory / "redis", self.ports["6379"], settings)
        return self.resources.enter_context(kafka), self.resources.enter_context(redis)

    def start(self, arguments, variables):
        env = {name: value for name, value in variables.items() if value is not None}
        env["VOLSTREAM_METRICS_PORT"] = str(services.find_free_port())
        command = CommandProcess(self.directory, "volstream", *arguments, **self.image_env, **env)
        return self.resources.enter_context(command)

    def start_service(self, name, **variables):
        service = self.compose[name]
        return self.start(shlex.split(service["command"]), service["environment"] | variables)


def wait_until_ready(*commands):
    for command in commands:
        command.wait_until(lambda command=command: command.http_get("/readyz").status_code == 200, "readiness")


def get_listener_addresses(*commands):
    return [f"{host}:{port}" for command in commands for host, port in command.list_listeners()]


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, require_program):
    """The services of `docker compose up` with both profiles, except Grafana, fed by fake vendors on loopback."""
    for program in ("java", "redis-server", "prometheus"):
        require_program(program)
    first_day = f"{datetime.now(UTC) - timedelta(days=35):%Y-%m-%d}"
    with ExitStack() as resources:
        stack = Stack(tmp_path_factory.mktemp("stack"), resources)
        compiled_in_image = stack.list_compiled_files()
        kafka, redis = stack.start_servers()
        bars = resources.enter_context(FakeTradier(Timer(), {"SPX": FakeMarket(first_day, days=35)}))
        orats = resources.enter_context(FakeOrats(Timer(), first_day=first_day))
        vendors = {"VOLSTREAM_SOURCE_URL": bars.url, "VOLSTREAM_ORATS_URL": orats.url}
        producer = stack.start_service(
            "producer", VOLSTREAM_SOURCE="tradier", TRADIER_TOKEN=TOKEN, ORATS_TOKEN=TOKEN, **vendors
        )
        workers = [stack.start_service("worker") for _ in range(stack.compose["worker"]["deploy"]["replicas"])]
        monitor = stack.start_service("monitor")
        source_topic = resources.enter_context(closing(SourceTopic(kafka.address, "trades")))
        source_topic.write_trades(make_trades(["FIRM"], trades_per_symbol=30))
        books, bridge = stack.start_service("books"), stack.start_service("bridge")
        wait_until_ready(producer, *workers, monitor, books, bridge)
        jobs = {"workers": workers, "producers": [producer], "books": [books], "bridges": [bridge]}
        targets = {f"volstream-{job}": get_listener_addresses(*commands) for job, commands in jobs.items()}
        prometheus = resources.enter_context(Prometheus(stack.directory / "prometheus", targets))
        client = resources.enter_context(Client(redis.url))
        services.wait_until(lambda: client.get_many(["SPX"], skip_unknown=True, allow_stale=True), "SPX")
        services.wait_until(lambda: prometheus.query_values("count(volstream_ready == 1)") == [5], "scrapes")
        yield SimpleNamespace(**locals())


def send_event(deployment, value):
    producer = KafkaProducer(bootstrap_servers=deployment.kafka.address)
    producer.send("volstream.events", value, key=b"OTHER").get(60)
    producer.close()


def test_live_bars_reach_redis_and_the_monitor_without_recompiling(deployment):
    services.wait_until(lambda: deployment.client.get_many(["SPX"], True)["SPX"].valid_until > datetime.now(UTC), "now")
    services.wait_until(lambda: deployment.monitor.http_get("/api/symbol?symbol=SPX").status_code == 200, "the monitor")
    services.wait_until(
        lambda: deployment.client.books() == ["example"] and "FIRM" in deployment.client.symbols(),
        "the book and the bridged symbol",
    )
    assert deployment.compiled_in_image
    assert deployment.stack.list_compiled_files() == deployment.compiled_in_image


def test_every_dashboard_query_returns_data(deployment):
    tick = {"type": "tick", "symbol": "OTHER", "time": "2024-01-02T14:35:00Z", "open": 10, "price": 11}
    send_event(deployment, json.dumps(tick).encode())
    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    queries = [query for query in queries if LONG_HISTORY_METRIC not in query]
    assert len(queries) > 20
    for query in queries:
        expanded_query = query.replace("$__rate_interval", "1m").replace("$symbol", ".*")
        services.wait_until(
            lambda expanded_query=expanded_query: deployment.prometheus.query_values(expanded_query),
            expanded_query,
            timeout_seconds=60,
        )


def test_alerts_and_docs_match_exported_metrics_and_dead_letter_alert_fires(deployment):
    exported = {
        name for name in deployment.prometheus.call_api("label/__name__/values") if name.startswith("volstream_")
    }
    assert set(re.findall(r"volstream_\w+", (DEPLOY / "prometheus/alerts.yml").read_text())) <= exported | {
        LONG_HISTORY_METRIC
    }
    operations_page = (DEPLOY.parent / "docs/operations.md").read_text()
    assert [name for name in exported if re.sub("_(bucket|sum|count)$", "", name) not in operations_page] == []

    firing = 'ALERTS{alertname="VolstreamDeadLetters", alertstate="firing"}'
    assert not deployment.prometheus.query_values(firing)
    send_event(deployment, b"not JSON")
    services.wait_until(lambda: deployment.prometheus.query_values(firing), "the alert")
    assert deployment.prometheus.query_values('sum(volstream_events_dropped_total{cause="malformed"})') == [1]


def test_kubernetes_pods_take_over_and_the_archive_is_complete(deployment):
    config, *_ = deployment.stack.load_documents("kubernetes/workers.yaml")
    deployment.producer.process.terminate()
    deployment.producer.wait_for_exit()
    services.wait_until(lambda: deployment.prometheus.query_values("sum(volstream_lag_records)") == [0], "no lag")
    for worker in deployment.workers:
        worker.process.terminate()
        assert all(json.loads(line)["level"] for line in worker.wait_for_exit().splitlines())

    archived = pd.read_parquet(deployment.stack.directory / "archive/volstream").query("symbol == 'SPX'")
    assert archived["time"].is_unique
    assert list(archived["time"][-100:]) == [record.time for record in deployment.client.history("SPX")]

    pods = {}
    for name in "workers", "books", "bridge":
        [manifest] = [
            document
            for document in deployment.stack.load_documents(f"kubernetes/{name}.yaml")
            if document["kind"] == "Deployment"
        ]
        [container] = manifest["spec"]["template"]["spec"]["containers"]
        pod = pods[name] = deployment.stack.start(container["args"], config["data"])
        wait_until_ready(pod)
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert pod.http_get(container[probe]["httpGet"]["path"]).status_code == 200
    gauge = 'volstream_volatility{horizon="1d",symbol="SPX"}'
    pods["workers"].wait_until(lambda: gauge in pods["workers"].http_get("/metrics").text, "SPX")
