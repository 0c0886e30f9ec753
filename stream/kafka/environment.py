"""A server's credentials, read from variables such as `VOLSTREAM_KAFKA_*` because flags show in `ps`."""

import os
import ssl
from dataclasses import dataclass

from ..errors import SettingsError


@dataclass(frozen=True)
class ServerEnvironment:
    """One server's environment variables: `ServerEnvironment("VOLSTREAM_KAFKA")["USERNAME"]`, or None if unset."""

    prefix: str

    def __getitem__(self, name: str) -> str | None:
        return os.environ.get(f"{self.prefix}_{name}") or None

    @property
    def address_flag(self) -> str:
        """The command-line flag for this server's address."""
        return "--" + self.prefix.removeprefix("VOLSTREAM_").lower().replace("_", "-")

    @property
    def has_token(self) -> bool:
        return any(self[name] for name in ("TOKEN", "TOKEN_FILE", "TOKEN_URL"))

    def get_choice(self, name: str, choices: tuple[str, ...], default: str) -> str:
        value = (self[name] or default).upper()
        if value not in choices:
            raise SettingsError(f"{self.prefix}_{name} must be one of {', '.join(choices)}")
        return value

    def get_credentials(self, required_by: str) -> tuple[str, str]:
        user, password = self["USERNAME"], self["PASSWORD"]
        if not (user and password):
            raise SettingsError(f"{required_by} needs {self.prefix}_USERNAME and {self.prefix}_PASSWORD")
        return user, password

    def create_tls_context(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self["CA_FILE"])
            if certificate := self["CERT_FILE"]:
                context.load_cert_chain(certificate, self["KEY_FILE"], self["KEY_PASSWORD"] or "")
        except OSError as error:
            raise SettingsError(f"cannot load {self.prefix}_CA_FILE, _CERT_FILE or _KEY_FILE: {error}") from None
        # Strict verification, the default since Python 3.13, rejects a CA created by plain `openssl req -x509`.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return context


KAFKA_ENVIRONMENT = ServerEnvironment("VOLSTREAM_KAFKA")
