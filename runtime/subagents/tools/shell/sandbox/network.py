"""Gives a sandbox its one way out: a port on its own loopback, on which our proxy listens."""

import math
import os
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import attrs

from subagents.config.hosts import HostPattern
from subagents.models.transport.network_settings import authority_files, bundle_of
from subagents.tools.files.workspace import open_folder, replace_file
from subagents.tools.shell.processes import Command, Output, host_python, run_command
from subagents.tools.shell.sandbox import bubblewrap

# A socket stays in the namespace where it was made, and a process with threads can't enter one.
_MAKE_LISTENER = """
import socket, sys
listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
socket.send_fds(socket.socket(fileno=int(sys.argv[1])), [b"."], [listener.fileno()])
"""
_SYSTEM_PYTHON = "/usr/bin/python3"
_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
_AUTHORITIES = ".subagents-authorities.pem"
_AUTHORITY_VARIABLES = (
    *("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "PIP_CERT"),
    *("GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS", "NPM_CONFIG_CAFILE", "CARGO_HTTP_CAINFO"),
)
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]*-----END CERTIFICATE-----")


def python_program() -> str | None:
    """A host that is frozen, or embedded, has no Python of its own."""
    return host_python() or (_SYSTEM_PYTHON if os.access(_SYSTEM_PYTHON, os.X_OK) else None)


async def listen_inside(shared: bubblewrap.Shared) -> socket.socket:
    """A socket that listens on the run's loopback. Raises `OSError`."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        argv = [str(python_program()), "-I", "-S", "-c", _MAKE_LISTENER, str(theirs.fileno())]
        descriptors = (*shared.namespaces.values(), theirs.fileno())
        command = Command(
            [*bubblewrap.entering(shared), *argv], "/", {}, contained=True, descriptors=descriptors
        )
        if await run_command(command, math.inf, output := Output(1000)) != 0:
            raise OSError(f"the sandbox's proxy can't start: {output.text().strip()}")
        _, [listener], _, _ = socket.recv_fds(ours, 1, 1)
    os.set_inheritable(listener, False)
    return socket.socket(fileno=listener)


def using_proxy(command: Command, port: int, hosts: Sequence[str], tmp: Path | None) -> Command:
    """The command, with the usual variables for a proxy. It writes a file, so use a thread."""
    # A loopback name means the run's own, unless it is listed and so means the host's.
    listed = {HostPattern.parse(entry).host for entry in hosts}
    variables = dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{port}")
    variables["no_proxy"] = ",".join(name for name in _LOOPBACK if name not in listed)
    variables |= {name.upper(): value for name, value in variables.items()}
    variables["NODE_USE_ENV_PROXY"] = "1"
    if tmp and _share_authorities(tmp.resolve()):
        variables |= dict.fromkeys(_AUTHORITY_VARIABLES, f"/tmp/{_AUTHORITIES}")
    return attrs.evolve(command, environment={**command.environment, **variables})


def _share_authorities(tmp: Path) -> bool:
    """Give commands the certificates that the host trusts, without any keys from those files."""
    with suppress(OSError), open_folder(tmp) as folder:
        if os.path.lexists(tmp / _AUTHORITIES):
            return True
        if certificates := _CERTIFICATE.findall(bundle_of(authority_files())):
            replace_file(folder, _AUTHORITIES, b"\n".join(certificates) + b"\n")
            return True
    return False
