"""The proxy and the certificates that this machine and its environment prescribe for a URL."""

import logging
import os
import re
import ssl
import sys
import urllib.request
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from ipaddress import ip_address, ip_network
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import attrs

# These may name only a company's own authority, so they add to the system's and don't replace them.
_EXTRA_AUTHORITIES = ("CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_VARIABLES = (
    *_PROXIES,
    *(name.lower() for name in _PROXIES),
    *_EXTRA_AUTHORITIES,
    *("SSL_CERT_FILE", "SSL_CERT_DIR"),
    # We read none of these, but the programs that people run as servers do.
    *("AWS_CA_BUNDLE", "GIT_SSL_CAINFO", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "PIP_CERT"),
    *("NODE_USE_ENV_PROXY", "NODE_USE_SYSTEM_CA", "UV_NATIVE_TLS"),
)
_THIS_MACHINE = ("localhost", "127.0.0.0/8", "::1", "0.0.0.0", "::")
# OpenSSL looks in a folder only for names made from a certificate's hash.
_HASHED_NAME = f"{'[0-9a-f]' * 8}.[0-9]*"
# A shorter part of a URL, such as `/mcp`, or piece of a part, such as `hooks`, is not a secret.
_SHORTEST_PART, _SHORTEST_PIECE = 5, 8

log = logging.getLogger("subagents.network")


@attrs.frozen
class NetworkSettings:
    """`proxy` is "" for none. With no files of `authorities`, the library finds its own."""

    proxy: str = attrs.field(repr=False)
    authorities: tuple[str, ...]
    uses_keychain: bool

    @property
    def shown_proxy(self) -> str:
        """The proxy without its login."""
        scheme, _, address = _split_login(self.proxy)
        return scheme + address

    @property
    def via(self) -> str:
        """Words that name the proxy at the end of an error, if there is one."""
        return f" through the proxy {self.shown_proxy}" if self.proxy else ""


def network_settings(url: str) -> NetworkSettings:
    """Reads files and, on macOS, the system's settings."""
    proxy = _proxy_for(url)
    uses_tls = any(address.lower().startswith("https:") for address in (url, proxy))
    uses_keychain = sys.platform == "darwin" and not _chosen_authorities()
    return NetworkSettings(proxy, authority_files() if uses_tls else (), uses_keychain)


def network_variables() -> dict[str, str]:
    """The host's variables that another program needs to get through the same network."""
    return {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def hide_url(text: str, url: str) -> str:
    """Remove from `text` whatever in `url` may be a key: its login, its path and its query."""
    parts = urlsplit(url)
    private = (parts.netloc.rpartition("@")[0], parts.path, parts.query)
    pieces = {*private, *(piece for part in private for piece in re.split("[/:&=]", part))}
    pieces |= {unquote(piece) for piece in pieces}
    for piece in sorted(pieces, key=lambda piece: (-len(piece), piece)):
        if len(piece) >= (_SHORTEST_PART if piece in private else _SHORTEST_PIECE):
            text = text.replace(piece, "[redacted]")
    return text


def authority_files() -> tuple[str, ...]:
    """The files of all the certificates to trust."""
    system = ssl.get_default_verify_paths()
    places = _chosen_authorities() or [system.cafile or system.capath or ""]
    for name in _EXTRA_AUTHORITIES:
        if (place := os.environ.get(name)) and os.access(place, os.R_OK):
            places.append(place)
        elif place:
            log.warning("%s is ignored, as %s can't be read", name, place)
    files = [file for place in places if place for file in _files_at(place)]
    # With nothing in the chosen places nothing is trusted, and the error names the first.
    return tuple(dict.fromkeys(files or _chosen_authorities()[:1]))


def bundle_of(authorities: Iterable[str]) -> bytes:
    return b"\n".join(Path(file).read_bytes() for file in authorities)


def environment_for_python(folder: Path) -> dict[str, str]:
    """The environment for a Python process. httpx reads one bundle, which is made in `folder`."""
    if len(authorities := authority_files()) < 2:
        return dict(os.environ)
    (bundle := folder / "authorities.pem").write_bytes(bundle_of(authorities))
    return os.environ | {"SSL_CERT_FILE": str(bundle)}


@cache
def tls_context() -> ssl.SSLContext:
    """The same authorities, for httpx. Slow the first time, as it also imports that."""
    import httpx2

    context = httpx2.create_ssl_context()
    for file in authority_files():
        with suppress(ssl.SSLError):  # it holds no certificate
            context.load_verify_locations(file)
    return context


def _chosen_authorities() -> list[str]:
    """The places that OpenSSL's own variables name, to replace the system's."""
    folders = os.environ.get("SSL_CERT_DIR", "").split(os.pathsep)
    file = os.environ.get("SSL_CERT_FILE")
    return [*filter(None, [file]), *(f"{folder}/" for folder in folders if folder)]


def _files_at(place: str) -> list[str]:
    if not (place.endswith("/") or Path(place).is_dir()):
        return [place]
    return sorted(str(file) for file in Path(place).glob(_HASHED_NAME) if os.access(file, os.R_OK))


def _proxy_for(url: str) -> str:
    """No proxy is used for this machine, which a proxy would take to mean its own."""
    parts, proxies = urlsplit(url), urllib.request.getproxies()
    host = (parts.hostname or "").rstrip(".")
    port = parts.port or (443 if parts.scheme == "https" else 80)
    exempt = (*_THIS_MACHINE, *_exempt_hosts(proxies.get("no", ""), parts.scheme))
    if not host or any(_covers(entry, host, port) for entry in exempt):
        return ""
    scheme, login, address = _split_login(proxies.get(parts.scheme) or proxies.get("all", ""))
    if address and "://" not in scheme + address:
        scheme = "http://"
    # libcurl would refuse a bare `/` in the login, and quote part of the password.
    return f"{scheme}{quote(os.fsencode(login), '%:')}{'@' * bool(login)}{address}"


def _split_login(proxy: str) -> tuple[str, str, str]:
    """A proxy's `scheme://`, its login and its address. The first two may be empty."""
    before, _, address = proxy.strip().rpartition("@")
    scheme, slashes, login = before.partition("://") if "://" in before else ("", "", before)
    return scheme + slashes, login, address


def _exempt_hosts(no_proxy: str, scheme: str) -> list[str]:
    """The entries of `NO_PROXY`, without the `https://` or the `*.` that people put before them."""
    entries = (entry.rpartition("://") for entry in no_proxy.lower().replace(",", " ").split())
    return [
        host.removeprefix("*.").rstrip("/")
        for only, _, host in entries
        if host and only in ("", "all", scheme)
    ]


def _covers(entry: str, host: str, port: int) -> bool:
    """`entry` is `*`, or a host, a domain or a range of addresses, with or without a port."""
    for name in (entry, entry.removesuffix(f":{port}")):
        name = name.strip("[].")
        with suppress(ValueError):
            if ip_address(host) in ip_network(name, strict=False):
                return True
        if name in ("*", host) or host.endswith(f".{name}"):
            return True
    return False
