"""The transport, on libcurl, which does HTTP, TLS and proxies in C."""

import errno
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import pycurl
import trio

from subagents.forks import keep_from_forks
from subagents.models.transport.curl_multi import CurlMulti
from subagents.models.transport.network_settings import NetworkSettings, bundle_of

# Takes a response's status and headers, whose names are in lower case.
OnHead = Callable[[int, Mapping[str, str]], None]
# Takes the next bytes of the body, decompressed.
OnBody = Callable[[bytes], None]

_FIXED_OPTIONS: dict[int, object] = {
    pycurl.PROTOCOLS: pycurl.PROTO_HTTP | pycurl.PROTO_HTTPS,
    # With a connection for each stream, a kill closes it, and one that breaks fails one run.
    pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,
    pycurl.ACCEPT_ENCODING: "gzip, deflate",
    pycurl.CONNECTTIMEOUT: 15,
    pycurl.MAXAGE_CONN: 30,
    pycurl.NOSIGNAL: 1,
    # A gateway drops a connection that is silent for minutes, as one is while a model thinks.
    pycurl.TCP_KEEPALIVE: 1,
    pycurl.TCP_KEEPIDLE: 60,
    pycurl.TCP_KEEPINTVL: 15,
    pycurl.NOPROXY: "",  # or libcurl would read the variable, by rules of its own
}
_ABORT = -1
_HUNG_UP = (pycurl.E_RECV_ERROR, pycurl.E_GOT_NOTHING)
_USER_AND_PASSWORD = re.compile(r"[^\s'\"/]*@")
_TRUST_HINT = "if your network has its own authority, name its file in CURL_CA_BUNDLE"
# What one new connection can need: its sockets, a name lookup and the certificates.
_FILES_TO_CONNECT = 4


class TransportError(Exception):
    """The connection couldn't be made, or it broke. The text holds no header and no password."""


class CurlTransport:
    """Sends requests to one server, for many tasks at once, and reuses its connections.

    The body is pushed to a function, since waking a task for each small event of a stream would
    cost more than all the rest of reading it.
    """

    def __init__(self, settings: NetworkSettings) -> None:
        with ExitStack() as files:
            self._options = _FIXED_OPTIONS | _options_for(settings, files)
            try:
                self._multi = CurlMulti()
            except pycurl.error as error:
                raise _lack_of_files() or TransportError(str(error)) from None
            self._files = files.pop_all()

    async def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: bytes,
        on_head: OnHead,
        on_body: OnBody,
    ) -> None:
        """Return when the response has ended. No redirect is followed, and no cookie is kept.

        Raises `TransportError`, `OSError` if no more files can be opened, or whatever one of the
        two functions raised. They run in another task and must not block. Any exception, and
        cancellation, closes the connection at once.
        """
        ended = trio.Event()
        with self.sending(method, url, headers, body, on_head, on_body, ended.set) as transfer:
            await ended.wait()
        if transfer.failure:
            raise transfer.failure

    @contextmanager
    def sending(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: bytes,
        on_head: OnHead,
        on_body: OnBody,
        on_end: Callable[[], None],
    ) -> Iterator["Transfer"]:
        """Keep a request under way. Leaving before `on_end` is called closes its connection."""
        handle = pycurl.Curl()
        transfer = Transfer(handle, on_head, on_body, on_end)
        # A semicolon sends an empty value. "Expect:" drops a header that delays large bodies.
        lines = [f"{name}: {value}" if value else f"{name};" for name, value in headers.items()]
        options = self._options | {
            pycurl.URL: url.encode(),
            pycurl.HTTPHEADER: [*lines, "Expect:"],
            pycurl.SOCKOPTFUNCTION: _take_new_socket,
            pycurl.PREREQFUNCTION: transfer.connected,
            pycurl.HEADERFUNCTION: transfer.take_header,
            pycurl.WRITEFUNCTION: transfer.take_body,
        }
        if body or method == "POST":
            options[pycurl.POSTFIELDS] = body
        if method != "POST":
            options[pycurl.CUSTOMREQUEST] = method
        try:
            for option, value in options.items():
                handle.setopt(option, value)
            self._multi.start(handle, transfer.end)
            yield transfer
        finally:
            self._multi.stop(handle)
            handle.close()

    async def aclose(self) -> None:
        with self._files:
            await self._multi.aclose()


class Transfer:
    """The functions that libcurl calls for one request. No exception can pass through it.

    `headers` keeps the response's repeated ones apart. `failure` is why it ended, if it failed.
    """

    def __init__(
        self, handle: pycurl.Curl, on_head: OnHead, on_body: OnBody, on_end: Callable[[], None]
    ) -> None:
        self.failure: BaseException | None = None
        self.status = 0
        self.headers: list[tuple[str, str]] = []
        self._handle, self._on_head, self._on_body, self._on_end = handle, on_head, on_body, on_end
        self._is_connected = False

    def connected(self, *_: object) -> int:
        # When a used connection closes with no reply, libcurl comes here again to repeat the
        # request. The server may have acted on it, so only our caller may decide that.
        if self._is_connected:
            self.failure = TransportError("the connection closed with no reply")
            return pycurl.PREREQFUNC_ABORT
        self._is_connected = True  # any head before this is a proxy's
        return pycurl.PREREQFUNC_OK

    def take_header(self, line: bytes) -> int | None:
        try:
            if line.startswith(b"HTTP/"):
                self.status, self.headers = int(line.split()[1][:3]), []
            elif line.strip():
                name, _, value = line.decode("latin-1").partition(":")
                self.headers.append((name.strip().lower(), value.strip()))
            elif self._is_connected and self.status >= 200:
                self._on_head(self.status, dict(self.headers))
        except BaseException as error:
            self.failure = error
            return _ABORT
        return None

    def take_body(self, chunk: bytes) -> int | None:
        try:
            self._on_body(chunk)
        except BaseException as error:
            self.failure = error
            return _ABORT
        return None

    def end(self, error: pycurl.error | None) -> None:
        if error and not self.failure:
            self.failure = self._explained(*error.args)
        self._on_end()

    def _explained(self, code: int, message: str) -> Exception:
        number = self._handle.getinfo(pycurl.OS_ERRNO)
        if number in (errno.EMFILE, errno.ENFILE):
            return OSError(number, os.strerror(number))
        if not self.status and (lack := _lack_of_files()):
            return lack
        if code == pycurl.E_PEER_FAILED_VERIFICATION:
            message = f"certificate verify failed: {message}; {_TRUST_HINT}"
        elif code == pycurl.E_COULDNT_CONNECT and number:
            message = f"{message}: {os.strerror(number)}"
        elif code in _HUNG_UP and not self.status and self._is_plain_http():
            message = f"{message}; if that port speaks TLS, the baseUrl needs https://"
        return TransportError(_USER_AND_PASSWORD.sub("", message or pycurl.easy_strerror(code)))

    def _is_plain_http(self) -> bool:
        return str(self._handle.getinfo(pycurl.EFFECTIVE_URL)).lower().startswith("http:")


def _take_new_socket(descriptor: int, _purpose: int) -> int:
    keep_from_forks(descriptor)
    return 0


def _lack_of_files() -> OSError | None:
    """The error if no more files can be opened. libcurl hides that cause, so we test for it."""
    with ExitStack() as opened:
        try:
            for _ in range(_FILES_TO_CONNECT):
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            return error if error.errno in (errno.EMFILE, errno.ENFILE) else None
    return None


def _options_for(settings: NetworkSettings, files: ExitStack) -> dict[int, object]:
    options: dict[int, object] = {pycurl.PROXY: os.fsencode(settings.proxy)}
    if settings.authorities:
        options |= {pycurl.CAPATH: None, pycurl.PROXY_CAPATH: None}
        bundle = os.fsencode(_as_one_file(settings.authorities, files))
        options |= {pycurl.CAINFO: bundle, pycurl.PROXY_CAINFO: bundle}
    if settings.uses_keychain:
        native = pycurl.SSLOPT_NATIVE_CA
        options |= {pycurl.SSL_OPTIONS: native, pycurl.PROXY_SSL_OPTIONS: native}
    return options


def _as_one_file(authorities: tuple[str, ...], files: ExitStack) -> str:
    """libcurl reads one file once for all connections, but anything else again for each."""
    if len(authorities) == 1:
        return authorities[0]
    # On Linux it needs no name, so a crash leaves nothing and no cleaner of /tmp removes it.
    has_name = sys.platform != "linux"
    opened = tempfile.NamedTemporaryFile if has_name else tempfile.TemporaryFile
    bundle = files.enter_context(opened())
    bundle.write(bundle_of(authorities))
    bundle.flush()
    return bundle.name if has_name else f"/proc/self/fd/{bundle.fileno()}"
