"""The transport, on libcurl, which does HTTP, TLS and proxies in C."""

import errno
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack

import pycurl
import trio

from subagents.models.curl_multi import CurlMulti
from subagents.models.network_settings import NetworkSettings
from subagents.models.transport import OnBody, OnHead, TransportError

_FIXED_OPTIONS: dict[int, object] = {
    pycurl.PROTOCOLS: pycurl.PROTO_HTTP | pycurl.PROTO_HTTPS,
    # With a connection for each stream, a kill closes it, and one that breaks fails one run.
    pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,
    pycurl.ACCEPT_ENCODING: "gzip, deflate",
    pycurl.CONNECTTIMEOUT: 15,
    pycurl.MAXAGE_CONN: 30,
    pycurl.NOSIGNAL: 1,
}
_ABORT = -1
_HUNG_UP = (pycurl.E_RECV_ERROR, pycurl.E_GOT_NOTHING)
_USER_AND_PASSWORD = re.compile(r"[^\s'\"/]*@")
# What one new connection can need: its sockets, a name lookup and the certificates.
_FILES_TO_CONNECT = 4


class CurlTransport:
    """Connections to one server, which later requests use again."""

    def __init__(self, settings: NetworkSettings) -> None:
        self._options = _FIXED_OPTIONS | _options_for(settings)
        try:
            self._multi = CurlMulti()
        except pycurl.error as error:
            raise _lack_of_files() or TransportError(str(error)) from None

    async def post(
        self, url: str, headers: Mapping[str, str], body: bytes, on_head: OnHead, on_body: OnBody
    ) -> None:
        handle = pycurl.Curl()
        transfer = _Transfer(handle, on_head, on_body)
        # A semicolon sends an empty value. "Expect:" drops a header that delays large bodies.
        lines = [f"{name}: {value}" if value else f"{name};" for name, value in headers.items()]
        options = self._options | {
            pycurl.URL: url.encode(),
            pycurl.HTTPHEADER: [*lines, "Expect:"],
            pycurl.POSTFIELDS: body,
            pycurl.PREREQFUNCTION: transfer.connected,
            pycurl.HEADERFUNCTION: transfer.take_header,
            pycurl.WRITEFUNCTION: transfer.take_body,
        }
        try:
            for option, value in options.items():
                handle.setopt(option, value)
            self._multi.start(handle, transfer.end)
            await transfer.ended.wait()
        finally:
            self._multi.stop(handle)
            handle.close()
        if transfer.failure:
            raise transfer.failure

    async def aclose(self) -> None:
        await self._multi.aclose()


class _Transfer:
    """The functions that libcurl calls for one request. No exception can pass through it."""

    def __init__(self, handle: pycurl.Curl, on_head: OnHead, on_body: OnBody) -> None:
        self.ended = trio.Event()
        self.failure: BaseException | None = None
        self._handle, self._on_head, self._on_body = handle, on_head, on_body
        self._is_connected = False
        self._status = 0
        self._headers: dict[str, str] = {}

    def connected(self, *_: object) -> int:
        self._is_connected = True  # any head before this is a proxy's
        return pycurl.PREREQFUNC_OK

    def take_header(self, line: bytes) -> int | None:
        try:
            if line.startswith(b"HTTP/"):
                self._status, self._headers = int(line.split()[1][:3]), {}
            elif line.strip():
                name, _, value = line.decode("latin-1").partition(":")
                self._headers[name.strip().lower()] = value.strip()
            elif self._is_connected and self._status >= 200:
                self._on_head(self._status, self._headers)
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
        self.ended.set()

    def _explained(self, code: int, message: str) -> Exception:
        number = self._handle.getinfo(pycurl.OS_ERRNO)
        if number in (errno.EMFILE, errno.ENFILE):
            return OSError(number, os.strerror(number))
        if not self._status and (lack := _lack_of_files()):
            return lack
        if code == pycurl.E_PEER_FAILED_VERIFICATION:
            message = f"certificate verify failed: {message}"
        elif code == pycurl.E_COULDNT_CONNECT and number:
            message = f"{message}: {os.strerror(number)}"
        elif code in _HUNG_UP and not self._status and self._is_plain_http():
            message = f"{message}; if that port speaks TLS, the baseUrl needs https://"
        return TransportError(_USER_AND_PASSWORD.sub("", message or pycurl.easy_strerror(code)))

    def _is_plain_http(self) -> bool:
        return str(self._handle.getinfo(pycurl.EFFECTIVE_URL)).lower().startswith("http:")


def _lack_of_files() -> OSError | None:
    """libcurl reports this as a failure of whatever needed the file, so we try for ourselves."""
    with ExitStack() as opened:
        try:
            for _ in range(_FILES_TO_CONNECT):
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            return error if error.errno in (errno.EMFILE, errno.ENFILE) else None
    return None


def _options_for(settings: NetworkSettings) -> dict[int, object]:
    # Both are always set, or libcurl would read the variables by rules of its own.
    options: dict[int, object] = {
        pycurl.PROXY: os.fsencode(settings.proxy),
        pycurl.NOPROXY: os.fsencode(",".join(settings.no_proxy)),
    }
    if settings.ca_file or settings.ca_folder:
        file = os.fsencode(settings.ca_file) if settings.ca_file else None
        folder = os.fsencode(settings.ca_folder) if settings.ca_folder else None
        options |= {pycurl.CAINFO: file, pycurl.PROXY_CAINFO: file}
        options |= {pycurl.CAPATH: folder, pycurl.PROXY_CAPATH: folder}
    if settings.uses_keychain:
        native = pycurl.SSLOPT_NATIVE_CA
        options |= {pycurl.SSL_OPTIONS: native, pycurl.PROXY_SSL_OPTIONS: native}
    return options
