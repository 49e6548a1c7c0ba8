"""A client of `subagents serve`."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from json import dumps
from typing import Any
from urllib.parse import quote

import httpx2
import msgspec

from subagents.domain.runs import RunInfo
from subagents.domain.text import storable
from subagents.errors import InvalidRequest, SubagentsError, describe
from subagents.server.address import MAX_ROWS, Address

_ALL_TIME = 1e9
# Longer than a kill's grace, and than the gaps between a stream's keep-alives.
_SILENCE_SECONDS = 60


class Client:
    """Its methods raise `InvalidRequest` with the server's reason, or `SubagentsError`."""

    def __init__(self, url: str, http: httpx2.Client) -> None:
        self._url, self._http = url, http

    def get(self, path: str, **query: object) -> Any:
        with self._request("GET", path, query) as response:
            return _answer(response)

    def post(self, path: str, **body: object) -> Any:
        content = storable(dumps(body, ensure_ascii=False))
        with self._request("POST", path, {}, content) as response:
            return _answer(response)

    def call_tool(self, session: str, tool: str, **args: object) -> Any:
        reply = self.post("/tools/invoke", tool=tool, args=args, sessionKey=session)
        return reply["result"]["details"]

    def runs(self, limit: int = MAX_ROWS, session: str | None = None) -> list[RunInfo]:
        rows = self.get("/runs", recentMinutes=_ALL_TIME, limit=limit, sessionKey=session or "")
        return msgspec.convert(rows["runs"], list[RunInfo])

    def run(self, run_id: str) -> RunInfo:
        return msgspec.convert(self.get(f"/runs/{quote(run_id, safe='')}")["run"], RunInfo)

    def follow(self, path: str, **query: object) -> Generator[tuple[str, Any], None, None]:
        """A stream's events. The caller leaves once it has the last, so an end is a fault."""
        with self._request("GET", path, query | {"follow": True}) as response:
            for event in httpx2.EventSource(response, max_event_size=None):
                yield event.event, msgspec.json.decode(event.data)
        raise SubagentsError(f"the server at {self._url} stopped")

    @contextmanager
    def _request(
        self, method: str, path: str, query: dict[str, object], content: str | None = None
    ) -> Iterator[httpx2.Response]:
        params = {name: storable(str(value)) for name, value in query.items()}
        try:
            with self._http.stream(method, self._url + path, params=params, content=content) as got:
                if not got.is_success:
                    raise InvalidRequest(
                        msgspec.json.decode(got.read(), type=_Refusal).error.message
                    )
                yield got
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise SubagentsError(f"no answer from {self._url}: {describe(error)}") from None
        except msgspec.DecodeError:
            raise SubagentsError(f"{self._url} doesn't answer as `subagents serve` does") from None


class _Answer(msgspec.Struct):
    ok: bool


def _answer(response: httpx2.Response) -> Any:
    """Another program's server may answer with JSON too."""
    msgspec.json.decode(response.read(), type=_Answer)
    return msgspec.json.decode(response.content)


class _Reason(msgspec.Struct):
    message: str


class _Refusal(msgspec.Struct):
    error: _Reason


@contextmanager
def connect(address: Address) -> Iterator[Client]:
    secure = address.url.lower().startswith("https:")
    with httpx2.Client(
        headers={"authorization": f"Bearer {address.token}"},
        timeout=_SILENCE_SECONDS,
        # Plain HTTP needs no certificates, and mustn't show the token to a proxy.
        verify=secure,
        trust_env=secure,
    ) as http:
        yield Client(address.url, http)
