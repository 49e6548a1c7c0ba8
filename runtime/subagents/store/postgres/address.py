"""A namespace's address, and a name for it that messages can show, as it has no password."""

import os
import re
from hashlib import sha256
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from subagents.domain.text import one_line
from subagents.errors import ConfigError

_NAMESPACE = re.compile(r"[a-z0-9_-]{1,50}")
_FORM = "postgresql://user:password@host:port/name"
# A gateway drops a connection that is silent for minutes, as an idle host's is.
_DEFAULTS = {"fallback_application_name": "subagents", "keepalives_idle": 60}
# Short, so that a lost connection is made again well within a lease.
_CONNECT_SECONDS = 3
_OUR_LOCKS = int.from_bytes(b"SubA")


class Address:
    """A database and a namespace in it. Raises `ConfigError`, which never quotes the URL."""

    def __init__(self, url: str, namespace: str) -> None:
        if not (isinstance(namespace, str) and _NAMESPACE.fullmatch(namespace)):
            raise ConfigError("namespace: use 1 to 50 lower-case letters, digits, _ and -")
        given = _parse(url)
        self._options: dict[str, Any] = _DEFAULTS | given | {"client_encoding": "UTF8"}
        self.has_own_timeout = "connect_timeout" in given or "PGCONNECT_TIMEOUT" in os.environ
        if not self.has_own_timeout:
            self._options["connect_timeout"] = _CONNECT_SECONDS
        self.schema_name = f"subagents_{namespace}"
        self.schema = f'"{self.schema_name}"'
        # The keys of a shared advisory lock, which marks an owner's open transactions.
        self.mark = (_OUR_LOCKS, int.from_bytes(sha256(namespace.encode()).digest()[:4]) >> 1)
        server = ":".join(given[part] for part in ("host", "port") if part in given) or "localhost"
        place = "/".join(filter(None, (server, given.get("dbname"))))
        self.name = f'namespace "{namespace}" of PostgreSQL at {place}'

    def connect(self, writes: bool) -> psycopg.Connection[Any]:
        """A connection that `writes` skips the replicas among the URL's hosts."""
        options = self._options
        if writes and "PGTARGETSESSIONATTRS" not in os.environ:
            options = {"target_session_attrs": "read-write"} | options
        return psycopg.connect(autocommit=True, **options)

    def without_secrets(self, text: str) -> str:
        for key in ("password", "sslpassword"):
            if secret := self._options.get(key):
                text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return one_line(text, 400)


def _parse(url: str) -> dict[str, Any]:
    url = url.strip() if isinstance(url, str) else ""
    scheme, _, rest = url.partition("://")
    if scheme not in ("postgresql", "postgres"):
        raise ConfigError(f"database: expected a URL of the form {_FORM}")
    # libpq would take part of such a password for the host, and quote it in its errors.
    authority, _, path = rest.partition("/")
    if authority.count("@") > 1 or "@" in path:
        raise ConfigError("database: in a name or a password, write @ as %40 and / as %2F")
    try:
        options = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        raise ConfigError(
            f"database: the URL is malformed or has an unknown option. Its form is {_FORM}, "
            "with % written as %25"
        ) from None
    if not re.fullmatch(r"[0-9,]*", str(options.get("port", ""))):
        raise ConfigError(f"database: the port isn't a number. The URL's form is {_FORM}")
    return options
