"""TLS, SASL and passwords against real servers, through the commands."""

import socket
import ssl
import subprocess
from base64 import b64encode
from contextlib import ExitStack
from traceback import format_exception
from types import SimpleNamespace
from urllib.parse import quote

import pytest
import services
import trustme
from cryptography.hazmat.primitives import serialization
from kafka.admin import KafkaAdminClient, UserScramCredentialUpsertion
from support.command_process import CommandProcess, list_listeners
from support.scripted_server import serve_responses

from volstream import Client, VolstreamError
from volstream.producers.simulator import simulate_market
from volstream.stream.errors import SettingsError
from volstream.stream.kafka.environment import KAFKA_ENVIRONMENT
from volstream.stream.kafka.oauth import OAuthTokenProvider
from volstream.stream.kafka.topics import NamespaceTopics

pytestmark = pytest.mark.services

SECRET = "hunter2"
PASSWORD, WRONG_PASSWORD = f"{SECRET}/r@ght#", f"{SECRET}/wr@ng#"
MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
LOGIN_MODULE = "org.apache.kafka.common.security"


def write_identity(path, certificate, encryption):
    """Write the private key, in the PKCS #8 format that Java reads, followed by the certificate."""
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
    path.write_bytes(pem + certificate.cert_chain_pems[0].bytes())


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    directory, authority = tmp_path_factory.mktemp("pem"), trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca")
    trustme.CA().cert_pem.write_to_path(directory / "other_ca")
    write_identity(directory / "server", authority.issue_cert("127.0.0.1"), serialization.NoEncryption())
    encryption = serialization.BestAvailableEncryption(PASSWORD.encode())
    write_identity(directory / "client", authority.issue_cert("worker.example"), encryption)
    return SimpleNamespace(**{path.name: str(path) for path in directory.iterdir()})


@pytest.fixture(scope="module")
def kafka(tmp_path_factory, pem):
    ports = {protocol: services.find_free_port() for protocol in ("SSL", "SASL_SSL", "SASL_PLAINTEXT")}
    settings = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": pem.server,
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": pem.ca,
        "listener.name.ssl.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": ",".join(MECHANISMS),
    }
    plain = f'{LOGIN_MODULE}.plain.PlainLoginModule required user_risk="{PASSWORD}";'
    scram = f"{LOGIN_MODULE}.scram.ScramLoginModule required;"
    for listener in ("sasl_ssl", "sasl_plaintext"):
        for mechanism, login in zip(MECHANISMS, (plain, scram, scram), strict=True):
            settings[f"listener.name.{listener}.{mechanism.lower()}.sasl.jaas.config"] = login
    with services.Kafka(tmp_path_factory.mktemp("kafka"), settings=settings, listeners=ports) as server:
        admin = KafkaAdminClient(bootstrap_servers=server.address)
        for mechanism in MECHANISMS[1:]:
            admin.alter_user_scram_credentials([UserScramCredentialUpsertion("risk", mechanism, PASSWORD)])
        admin.close()
        server.addresses = {protocol: f"127.0.0.1:{port}" for protocol, port in ports.items()}
        yield server


@pytest.fixture(scope="module")
def redis(tmp_path_factory, pem):
    port = services.find_free_port()
    tls = {"tls-port": port, "tls-cert-file": pem.server, "tls-key-file": pem.server, "tls-auth-clients": "no"}
    with services.Redis(tmp_path_factory.mktemp("redis"), port, {"port": 0, "requirepass": PASSWORD, **tls}) as server:
        server.url = f"rediss://{server.address}?ssl_ca_certs={pem.ca}"
        yield server


@pytest.fixture
def settings(kafka, redis, pem, namespace):
    """Environment variables for SASL over TLS to Kafka, and for a password over TLS to Redis."""
    return {
        "VOLSTREAM_NAMESPACE": namespace,
        "VOLSTREAM_KAFKA": kafka.addresses["SASL_SSL"],
        "VOLSTREAM_KAFKA_CA_FILE": pem.ca,
        "VOLSTREAM_KAFKA_USERNAME": "risk",
        "VOLSTREAM_KAFKA_PASSWORD": PASSWORD,
        "VOLSTREAM_REDIS": redis.url,
        "VOLSTREAM_REDIS_PASSWORD": PASSWORD,
    }


def add_password(url, password):
    return url.replace("://", f"://default:{password}@")


def use_uncertified_host(address):
    """Return the same loopback address with a host name that the server's certificate does not list."""
    return address.replace("127.0.0.1", "localhost")


def assert_no_secret(text):
    assert SECRET not in text
    for password in (PASSWORD, WRONG_PASSWORD):
        assert b64encode(password.encode()).decode() not in text


def test_secured_pipeline_leaks_no_secret_and_listens_only_on_loopback(tmp_path, settings, kafka, redis, namespace):
    tape = simulate_market(3).tape()
    tape.to_csv(tmp_path / "tape.csv", index=False)
    url = add_password(redis.url, quote(PASSWORD, safe=""))
    with ExitStack() as stack:

        def start_command(*args):
            return stack.enter_context(CommandProcess(tmp_path, "volstream", *args, **settings))

        workers, monitor = (
            [start_command("consume"), start_command("consume", "--json-logs")],
            start_command("monitor", "--port=0"),
        )
        producer = start_command("produce", "tape", "tape.csv")
        producer.wait_for_exit()
        client = stack.enter_context(Client(url, namespace))
        workers[0].wait_until(lambda: client.symbols() and client.history("SIM")[-1].time == tape["time"].max(), "SIM")
        assert client.get("SIM", allow_stale=True).price == tape["close"].iloc[-1]
        reader = start_command("get", "SIM", "--allow-stale")
        assert "SIM" in reader.wait_for_exit()

        pages = [worker.http_get(path) for worker in workers for path in ("/metrics", "/readyz")]
        pages += [monitor.http_get("/readyz"), monitor.http_get("/api/symbol?symbol=SIM")]
        assert_no_secret("".join(page.text for page in pages))
        assert_no_secret("".join(command.read_output() for command in (*workers, monitor, producer, reader)))
        for process_id in (
            *(command.process.pid for command in (*workers, monitor)),
            kafka.find_process_id(),
            redis.find_process_id(),
        ):
            assert {host.removeprefix("::ffff:") for host, _ in list_listeners(process_id)} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("protocol", "mechanism"),
    [*(("SASL_SSL", mechanism) for mechanism in MECHANISMS), ("SASL_PLAINTEXT", "SCRAM-SHA-512"), ("SSL", "")],
)
def test_kafka_connects_with_each_protocol_and_mechanism(
    kafka, pem, settings, namespace, monkeypatch, protocol, mechanism
):
    settings |= {"VOLSTREAM_KAFKA_SECURITY_PROTOCOL": protocol, "VOLSTREAM_KAFKA_SASL_MECHANISM": mechanism}
    if protocol == "SSL":
        settings |= {"VOLSTREAM_KAFKA_CERT_FILE": pem.client, "VOLSTREAM_KAFKA_KEY_PASSWORD": PASSWORD}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with NamespaceTopics(kafka.addresses[protocol], namespace) as topics:
        assert topics.ensure_topic(topics.events) == topics.get_topic_identity(topics.events)


@pytest.mark.parametrize(
    ("changes", "address", "cause"),
    [
        ({"PASSWORD": WRONG_PASSWORD, "SASL_MECHANISM": "SCRAM-SHA-256"}, "{SASL_SSL}", "Authentication failed"),
        ({"CA_FILE": "{other_ca}"}, "{SASL_SSL}", "CERTIFICATE_VERIFY_FAILED"),
        ({}, "{uncertified_host}", "Hostname mismatch"),
        ({}, "{SASL_PLAINTEXT}", "whether it needs TLS"),
        ({"SECURITY_PROTOCOL": "SSL"}, "{SSL}", "VOLSTREAM_KAFKA_"),
        ({"CERT_FILE": "{client}", "KEY_PASSWORD": WRONG_PASSWORD}, "{SSL}", "cannot load"),
        ({}, f"risk:{PASSWORD}@{{SASL_SSL}}", "takes HOST:PORT"),
    ],
    ids=["password", "authority", "name", "no TLS", "no certificate", "key password", "password in address"],
)
def test_kafka_connection_error_has_the_cause_and_no_secret(
    kafka, pem, settings, namespace, monkeypatch, caplog, changes, address, cause
):
    placeholders = vars(pem) | kafka.addresses | {"uncertified_host": use_uncertified_host(kafka.addresses["SASL_SSL"])}
    settings |= {f"VOLSTREAM_KAFKA_{name}": value.format(**placeholders) for name, value in changes.items()}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("volstream.stream.kafka.connection.CONNECT_TIMEOUT_SECONDS", 3)
    with pytest.raises(VolstreamError, match=cause) as error_info:
        NamespaceTopics(address.format(**placeholders), namespace)
    assert_no_secret("".join(format_exception(error_info.value)) + caplog.text)


def test_default_openssl_ca_is_trusted_despite_strict_x509_default(tmp_path, monkeypatch, require_program):
    def create_certificate(name, *args):
        output_args = ["-keyout", f"{name}.key", "-out", name, "-subj", f"/CN={name}", "-nodes"]
        key_args = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        subprocess.run(
            [require_program("openssl"), "req", "-x509", *key_args, *output_args, *args], cwd=tmp_path, check=True
        )

    def create_strict_context(create=ssl.create_default_context, **options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    create_certificate("ca")
    create_certificate("server", "-CA", "ca", "-CAkey", "ca.key", "-addext", "subjectAltName=IP:127.0.0.1")
    monkeypatch.setattr(ssl, "create_default_context", create_strict_context)
    monkeypatch.setenv("VOLSTREAM_KAFKA_CA_FILE", str(tmp_path / "ca"))
    port = services.find_free_port()
    files = {"tls-cert-file": tmp_path / "server", "tls-key-file": tmp_path / "server.key"}
    with services.Redis(tmp_path / "redis", port, {"port": 0, "tls-port": port, "tls-auth-clients": "no", **files}):

        def perform_handshake(context):
            with socket.create_connection(("127.0.0.1", port)) as connection:
                context.wrap_socket(connection, server_hostname="127.0.0.1").close()

        with pytest.raises(ssl.SSLCertVerificationError):
            perform_handshake(create_strict_context(cafile=tmp_path / "ca"))
        perform_handshake(KAFKA_ENVIRONMENT.create_tls_context())

    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_context.load_cert_chain(*files.values())
    with serve_responses((200, {"access_token": "abc"}), tls_context=server_context) as provider:
        for name, value in {"TOKEN_URL": provider.url, "USERNAME": "me", "PASSWORD": "pw"}.items():
            monkeypatch.setenv(f"VOLSTREAM_KAFKA_{name}", value)
        assert OAuthTokenProvider(KAFKA_ENVIRONMENT).token() == "abc"
        monkeypatch.delenv("VOLSTREAM_KAFKA_CA_FILE")
        with pytest.raises(SettingsError, match="CERTIFICATE_VERIFY_FAILED"):
            OAuthTokenProvider(KAFKA_ENVIRONMENT)


def test_redis_connection_error_has_the_cause_and_no_secret(redis, pem, caplog):
    valid_url = add_password(redis.url, quote(PASSWORD, safe=""))
    causes = {
        redis.url: "did not accept",
        add_password(redis.url, quote(WRONG_PASSWORD, safe="")): "did not accept",
        add_password(redis.url, PASSWORD): "percent-encode",
        valid_url.replace(pem.ca, pem.other_ca): "CERTIFICATE_VERIFY_FAILED",
        use_uncertified_host(valid_url): "Hostname mismatch",
        valid_url.replace("rediss", "redis").partition("?")[0]: "cannot use Redis",
    }
    for url, cause in causes.items():
        with pytest.raises(VolstreamError, match=cause) as error_info:
            Client(url).symbols()
        assert_no_secret("".join(format_exception(error_info.value)) + caplog.text)


@pytest.mark.parametrize(("server", "cause"), [("KAFKA", "Authentication failed"), ("REDIS", "did not accept")])
def test_a_wrong_password_stops_a_worker_and_is_not_shown(tmp_path, settings, server, cause):
    settings[f"VOLSTREAM_{server}_PASSWORD"] = WRONG_PASSWORD
    output = CommandProcess(tmp_path, "volstream", "consume", **settings).wait_for_exit(code=1)
    assert cause in output
    assert "Traceback" not in output
    assert_no_secret(output)


def test_worker_leaks_no_secret_during_a_redis_outage(tmp_path, settings):
    with services.Redis(tmp_path / "redis", settings={"requirepass": PASSWORD}) as server:
        settings["VOLSTREAM_REDIS"] = add_password(server.url, quote(PASSWORD, safe=""))
        with CommandProcess(tmp_path, "volstream", "consume", **settings) as worker:
            worker.wait_until(lambda: worker.http_get("/readyz").status_code == 200, "readiness")
            server.kill()
            worker.wait_until(lambda: "; waiting" in worker.read_output(), "the warning")
            assert worker.http_get("/readyz").text == "waiting for redis\n"
            assert_no_secret(worker.read_output() + worker.http_get("/metrics").text)


def test_help_shows_no_password_from_the_file_or_the_environment(tmp_path, settings):
    (tmp_path / "volstream.toml").write_text(f'redis = "redis://:{SECRET}@127.0.0.1:1"')
    output = CommandProcess(tmp_path, "volstream", "consume", "--help", **settings).wait_for_exit()
    assert "--redis" in output
    assert_no_secret(output)
