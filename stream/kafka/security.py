"""Builds kafka-python's TLS and SASL settings from a server's environment variables."""

from importlib.util import find_spec
from typing import Any

from ..errors import SettingsError
from .environment import ServerEnvironment

PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
PASSWORD_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
MECHANISMS = (*PASSWORD_MECHANISMS, "OAUTHBEARER", "AWS_MSK_IAM", "GSSAPI")
_PACKAGE_AND_EXTRA = {"AWS_MSK_IAM": ("botocore", "aws"), "GSSAPI": ("gssapi", "kerberos")}


def build_security_settings(environment: ServerEnvironment) -> dict[str, Any]:
    """Build kafka-python's security settings. Credentials use TLS unless SASL_PLAINTEXT is set explicitly."""
    mechanism = environment.get_choice(
        "SASL_MECHANISM", MECHANISMS, "OAUTHBEARER" if environment.has_token else "PLAIN"
    )
    uses_sasl = environment["USERNAME"] or environment["PASSWORD"] or mechanism not in PASSWORD_MECHANISMS
    has_tls_files = environment["CA_FILE"] or environment["CERT_FILE"]
    default_protocol = "SASL_SSL" if uses_sasl else "SSL" if has_tls_files else "PLAINTEXT"
    protocol = environment.get_choice("SECURITY_PROTOCOL", PROTOCOLS, default_protocol)
    settings: dict[str, Any] = {"security_protocol": protocol}
    if protocol.endswith("SSL"):
        settings["ssl_context"] = environment.create_tls_context()
    if protocol.startswith("SASL"):
        settings |= {"sasl_mechanism": mechanism, **_build_sasl_settings(mechanism, environment)}
    return settings


def _build_sasl_settings(mechanism: str, environment: ServerEnvironment) -> dict[str, Any]:
    if mechanism in PASSWORD_MECHANISMS:
        user, password = environment.get_credentials(f"SASL with {mechanism}")
        return {"sasl_plain_username": user, "sasl_plain_password": password}
    if mechanism == "OAUTHBEARER":
        from .oauth import OAuthTokenProvider  # httpx is slow to import

        return {"sasl_oauth_token_provider": OAuthTokenProvider(environment)}
    package, extra = _PACKAGE_AND_EXTRA[mechanism]
    if not find_spec(package):
        raise SettingsError(f'{mechanism} needs {package}: in the volstream directory, run pip install ".[{extra}]"')
    return {"sasl_kerberos_service_name": environment["KERBEROS_SERVICE"] or "kafka"}
