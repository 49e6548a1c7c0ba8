"""The proxy and the certificates that this machine and its environment prescribe for a URL."""

import os
import ssl
import sys
import urllib.request
from urllib.parse import quote, urlsplit

import attrs


@attrs.frozen
class NetworkSettings:
    """`proxy` is "" for none. With neither kind of certificates, the library finds its own."""

    proxy: str = attrs.field(repr=False)
    no_proxy: tuple[str, ...]
    ca_file: str | None
    ca_folder: str | None
    uses_keychain: bool


def network_settings(url: str) -> NetworkSettings:
    """Reads files and, on macOS, the system's settings."""
    parts, proxies = urlsplit(url), urllib.request.getproxies()
    proxy = _as_url(proxies.get(parts.scheme) or proxies.get("all", ""))
    exempt = _exempt_hosts(proxies.get("no", ""), parts.scheme)
    # Python knows entries with a port, and libcurl knows ranges of addresses, so each has a look.
    host = parts.netloc.rpartition("@")[2]
    if "*" in exempt or urllib.request.proxy_bypass_environment(host, {"no": ",".join(exempt)}):  # type: ignore[attr-defined]
        proxy = ""
    if file := os.environ.get("SSL_CERT_FILE"):
        return NetworkSettings(proxy, exempt, file, None, uses_keychain=False)
    if folder := os.environ.get("SSL_CERT_DIR"):
        return NetworkSettings(proxy, exempt, None, folder, uses_keychain=False)
    # A file is read once for all connections, and a folder again for each.
    file = ssl.get_default_verify_paths().cafile
    return NetworkSettings(proxy, exempt, file, None, uses_keychain=sys.platform == "darwin")


def _as_url(proxy: str) -> str:
    """With its login escaped. libcurl would refuse a bare `/`, and quote part of the password."""
    before, at, address = proxy.strip().rpartition("@")
    scheme, slashes, login = before.partition("://") if "://" in before else ("", "", before)
    return f"{scheme}{slashes}{quote(os.fsencode(login), '%:')}{at}{address}"


def _exempt_hosts(no_proxy: str, scheme: str) -> tuple[str, ...]:
    """The entries of `NO_PROXY`, without the `https://` or the `*.` that people put before them."""
    entries = (entry.rpartition("://") for entry in no_proxy.replace(",", " ").split())
    return tuple(
        host.removeprefix("*.").rstrip("/")
        for only, _, host in entries
        if host and only in ("", "all", scheme)
    )
