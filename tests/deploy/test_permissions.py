"""Kafka permissions, on a real broker that enforces ACLs. Accounts authenticate with OAuth tokens."""

import json
import signal
import time
from base64 import b64encode, urlsafe_b64encode
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
import services
from kafka import KafkaAdminClient
from kafka.admin import ACL, ACLOperation, ACLPermissionType, ResourcePattern, ResourceType
from support.pipeline import PipelineHarness
from support.source_topic import FIELD_ARGUMENTS, SourceTopic, make_trades, read_topic_records

from volstream.producers.simulator import simulate_market
from volstream.stream.errors import SettingsError
from volstream.stream.kafka import security
from volstream.stream.kafka.environment import KAFKA_ENVIRONMENT
from volstream.stream.kafka.errors import KafkaPermanentError, KafkaUnavailableError
from volstream.stream.kafka.topics import AclGrant, NamespaceTopics, build_grants_by_command

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    """A broker whose plaintext listener has administrator rights. Other accounts use `sasl_address`."""
    port = services.find_free_port()
    module = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule"
    login = f'{module} required unsecuredLoginStringClaim_sub="broker";'
    settings = {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
        "sasl.enabled.mechanisms": "OAUTHBEARER",
        "listener.name.sasl_plaintext.oauthbearer.sasl.jaas.config": login,
    }
    with services.Kafka(tmp_path_factory.mktemp("kafka"), None, settings, {"SASL_PLAINTEXT": port}) as server:
        server.sasl_address = f"{services.HOST}:{port}"
        yield server


@pytest.fixture
def admin(broker):
    with closing(KafkaAdminClient(bootstrap_servers=broker.address)) as client:
        yield client


def make_token(account):
    parts = {"alg": "none"}, {"sub": account, "iat": time.time() - 60, "exp": time.time() + 3600}
    return "".join(urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") + "." for part in parts)


@pytest.fixture
def create_account(admin, tmp_path, namespace):
    """A function that creates an account with exactly `grants`, and returns its environment variables."""

    def create_account(grants):
        account = f"{namespace}-{len(list(tmp_path.glob('*.token')))}"
        (tmp_path / f"{account}.token").write_text(make_token(account) + "\n")
        acls = [
            ACL(
                f"User:{account}",
                "*",
                ACLOperation[operation.replace("Configs", "_Configs").upper()],
                ACLPermissionType.ALLOW,
                ResourcePattern(ResourceType[resource.upper()], name),
            )
            for resource, name, operations in grants
            for operation in operations
        ]
        assert not admin.create_acls(acls)["failed"]
        return {
            "VOLSTREAM_KAFKA_SECURITY_PROTOCOL": "SASL_PLAINTEXT",
            "VOLSTREAM_KAFKA_TOKEN_FILE": str(tmp_path / f"{account}.token"),
        }

    return create_account


@pytest.fixture
def run_command(broker, redis_url, namespace, tmp_path):
    """A function that runs a command with an account's environment variables, or as the administrator if empty."""
    with PipelineHarness(broker.address, redis_url, namespace) as pipeline:

        def run_command(env, *args, code=0):
            pipeline.flags[1] = broker.sasl_address if env else broker.address
            log = tmp_path / f"{len(list(tmp_path.glob('*.log')))}.log"
            return pipeline.start_command(log, *args, env={"VOLSTREAM_REDIS": redis_url, **env}).wait_for_exit(code)

        run_command.pipeline = pipeline
        yield run_command


def set_environment(monkeypatch, env):
    for name, value in env.items():
        monkeypatch.setenv(name, value)


def test_each_command_works_with_only_its_listed_acls(broker, run_command, create_account, namespace, tmp_path):
    output = run_command({}, "topics", "--partitions", 3, "--replicas", 1)
    assert f"{namespace}.forecasts is ready, with 3 partition(s)" in output
    assert f"--topic {namespace}.events --operation Read --operation DescribeConfigs" in output
    with closing(SourceTopic(broker.address, f"{namespace}-trades")) as source_topic:
        source_topic.write_trades(make_trades(trades_per_symbol=20))
        source_topic.write_records({"value": b"junk"})
    simulate_market(2).tape().to_csv(tmp_path / "tape.csv", index=False)
    (tmp_path / "books.csv").write_text("book,symbol,value\ndesk,SIM,100\n")
    run_command.pipeline.send_raw_records({"key": b"SIM", "value": b"junk"})
    commands = {
        "produce tape, live, orats; reload": ["produce", "tape", "tape.csv"],
        "produce kafka": ["produce", "kafka", "--from-topic", source_topic.name, *FIELD_ARGUMENTS, "--exit-at-end"],
        "consume --to-kafka": ["consume", "--to-kafka", "--exit-at-end"],
        "consume": ["consume", "--no-to-kafka", "--exit-at-end"],
        "books": ["books", "books.csv", "--exit-at-end"],
        "books --to-kafka": ["books", "books.csv", "--to-kafka", "--exit-at-end"],
    }
    grants = build_grants_by_command(namespace, source_topic.name)
    assert grants.keys() == commands.keys()
    for name, args in commands.items():
        if name == "consume":  # the namespace now uses --to-kafka, which this account cannot follow
            output = run_command(create_account(grants[name]), "consume", code=1)
            assert "--no-to-kafka" in output
            assert "Write" in output
        run_command(create_account(grants[name]), *args)
    assert len(run_command.pipeline.read_dead_letters()) == 2
    assert set(run_command.pipeline.client.symbols()) == {"AAA", "BBB", "CCC", "SIM"}
    assert run_command.pipeline.client.books() == ["desk"]


def test_worker_reports_all_missing_permissions_at_startup(admin, run_command, create_account, namespace):
    admin.create_topics([f"{namespace}.events"], wait_for_metadata=True)
    names = [f"{namespace}.events", f"{namespace}.dead-letters"]
    output = run_command(
        create_account([AclGrant("topic", name, ("Read", "Write", "Describe")) for name in names]), "consume", code=1
    )
    for expected in (
        f"Read on the group {namespace}",
        f"DescribeConfigs on the topic {names[0]}",
        f"Create on the topic {names[1]}",
    ):
        assert expected in output


def test_ensure_topic_reports_settings_that_the_account_cannot_alter(
    broker, admin, create_account, namespace, monkeypatch, caplog
):
    topics = {f"{namespace}.events": {}, f"{namespace}.forecasts": {"configs": {"cleanup.policy": "compact"}}}
    admin.create_topics(topics, wait_for_metadata=True)
    set_environment(monkeypatch, create_account(build_grants_by_command(namespace)["consume --to-kafka"]))
    with NamespaceTopics(broker.sasl_address, namespace) as namespace_topics:
        namespace_topics.ensure_topic(namespace_topics.events)
        assert "should have retention.ms=-1, not 604800000" in caplog.text
        with pytest.raises(SettingsError, match="compacted"):
            namespace_topics.ensure_topic(namespace_topics.forecasts)


def test_too_few_brokers_for_a_new_topic_is_a_retriable_error(broker, namespace):
    with (
        NamespaceTopics(broker.address, namespace, replica_count=3) as topics,
        pytest.raises(KafkaUnavailableError, match="3"),
    ):
        topics.ensure_topic(topics.events)


def test_oauth_token_is_fetched_from_the_token_url(broker, namespace, monkeypatch):
    class TokenHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            request_bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200 if self.headers["Authorization"] == f"Basic {b64encode(b'me:pw').decode()}" else 401)
            self.end_headers()
            self.wfile.write(json.dumps({"access_token": make_token("me"), "expires_in": 3600}).encode())

    request_bodies = []
    with HTTPServer((services.HOST, 0), TokenHandler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        login_settings = {
            "TOKEN_URL": f"http://{services.HOST}:{server.server_port}",
            "TOKEN_SCOPE": "kafka",
            "USERNAME": "me",
        }
        login_settings |= {
            "PASSWORD": "pw",
            "SECURITY_PROTOCOL": "SASL_PLAINTEXT",
            "TOKEN_EXTENSIONS": "logicalCluster=one",
        }
        set_environment(monkeypatch, {f"VOLSTREAM_KAFKA_{name}": value for name, value in login_settings.items()})
        with (
            NamespaceTopics(broker.sasl_address, namespace) as topics,
            pytest.raises(KafkaPermanentError, match="lacks"),
        ):
            topics.ensure_topic(topics.events)  # authenticated, but with no ACLs
        assert request_bodies == [b"grant_type=client_credentials&scope=kafka"]
        monkeypatch.setenv("VOLSTREAM_KAFKA_PASSWORD", "wrong")
        with pytest.raises(SettingsError, match="gave no token: 401"):
            NamespaceTopics(broker.sasl_address, namespace)
        server.shutdown()


@pytest.mark.parametrize(("mechanism", "extra"), [("aws_msk_iam", "aws"), ("GSSAPI", "kerberos")])
def test_iam_and_kerberos_default_to_tls_and_report_a_missing_extra(monkeypatch, mechanism, extra):
    """Checks only the settings, because authenticating would need AWS or a Kerberos realm."""
    monkeypatch.setenv("VOLSTREAM_KAFKA_SASL_MECHANISM", mechanism)
    monkeypatch.setattr(security, "find_spec", lambda _: True)
    settings = security.build_security_settings(KAFKA_ENVIRONMENT)
    assert (settings["security_protocol"], settings["sasl_mechanism"]) == ("SASL_SSL", mechanism.upper())
    assert settings.keys() <= KafkaAdminClient.DEFAULT_CONFIG.keys()
    monkeypatch.setattr(security, "find_spec", lambda _: None)
    with pytest.raises(SettingsError, match=rf'pip install "\.\[{extra}\]"'):
        security.build_security_settings(KAFKA_ENVIRONMENT)


def test_sigint_with_a_paused_broker_stops_the_producer_without_a_traceback(broker, run_command, tmp_path):
    simulate_market(30).tape().to_csv(tmp_path / "tape.csv", index=False)
    producer = run_command.pipeline.start_command(tmp_path / "log", "produce", "tape", "tape.csv", "--speed", 30_000)
    services.wait_until(lambda: read_topic_records(broker.address, run_command.pipeline.topic), "the first bars")
    broker.pause()
    try:
        time.sleep(0.5)  # so that some records are left unacknowledged
        producer.send_signal(signal.SIGINT)
        output = producer.wait_for_exit(130)
    finally:
        broker.resume()
    assert "Traceback" not in output
    assert "Exception" not in output
