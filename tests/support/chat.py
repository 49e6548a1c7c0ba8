"""Slack, Discord and a webhook receiver on one loopback socket, with their documented rules.

`faults` scripts the next requests: None serves one as usual, an `Answer` replaces the reply, and
`LOST` serves it but drops the connection unanswered.
"""

import json
import re
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

import trio
from standardwebhooks.webhooks import Webhook, WebhookVerificationError

SLACK_TOKEN = "slack-token-for-tests"
DISCORD_TOKEN = "discord-token-for-tests"
WEBHOOK_SECRET = "whsec_c2lnbmluZy1rZXktZm9yLXRlc3RzLW9ubHk="
LOST = object()

ROUTES = {
    "slack": {"channel": "slack", "to": "C100"},
    "discord": {"channel": "discord", "to": "100"},
    "webhook": {"channel": "webhook"},
}


@dataclass
class Answer:
    status: int = 200
    body: object = field(default_factory=dict)
    headers: dict = field(default_factory=dict)


@dataclass
class Request:
    path: str
    headers: dict
    raw: bytes
    at: float

    @property
    def body(self):
        return json.loads(self.raw)


@dataclass
class Message:
    """`place` is a channel or a thread."""

    place: str | None
    text: str
    request: Request


class ChatServices:
    def __init__(self, now=time.monotonic):
        self.requests, self.messages, self.threads = [], [], []
        self.faults = deque()
        self.webhook_secret = WEBHOOK_SECRET
        # Discord's bucket for each path: this many requests in this many seconds.
        self.bucket = (1000, 1)
        self.refused_for_haste = 0
        self._now, self._lock = now, threading.Lock()
        self._nonces, self._windows = {}, {}
        self._server = ThreadingTCPServer(("127.0.0.1", 0), _Handler)
        self._server.services = self
        self.url = f"http://127.0.0.1:{self._server.server_address[1]}"

    def __enter__(self):
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.01,))
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._thread.join()
        self._server.server_close()

    @property
    def config(self):
        return {
            "channels": {
                "slack": {"botToken": SLACK_TOKEN, "baseUrl": f"{self.url}/slack"},
                "discord": {"token": DISCORD_TOKEN, "baseUrl": f"{self.url}/discord"},
                "webhook": {"secret": self.webhook_secret, "url": f"{self.url}/hook"},
            }
        }

    @property
    def texts(self):
        return [message.text for message in self.messages]

    def texts_in(self, place):
        return [message.text for message in self.messages if message.place == place]

    def answer(self, path, headers, raw):
        with self._lock:
            self.requests.append(request := Request(path, headers, raw, self._now()))
            fault = self.faults.popleft() if self.faults else None
            if isinstance(fault, Answer):
                return fault
            answer = getattr(self, f"_{path.split('/')[1]}")(request)
            return None if fault is LOST else answer

    def _slack(self, request):
        body = request.body
        channel = {"#general": "C100"}.get(body["channel"], body["channel"])
        error = None
        if request.path != "/slack/chat.postMessage":
            error = "unknown_method"
        elif request.headers.get("authorization") != f"Bearer {SLACK_TOKEN}":
            error = "invalid_auth"
        elif not re.fullmatch(r"C\d+", channel):
            error = "channel_not_found"
        elif not body.get("text"):
            error = "no_text"
        if error:
            return Answer(body={"ok": False, "error": error})
        ts = f"1700000000.{len(self.messages):06}"
        self.messages.append(Message(body.get("thread_ts", channel), body["text"], request))
        if body["text"].startswith("Sub-agent: "):
            self.threads.append(ts)
        return Answer(body={"ok": True, "channel": channel, "ts": ts})

    def _discord(self, request):
        if request.headers.get("authorization") != f"Bot {DISCORD_TOKEN}":
            return Answer(401, {"message": "401: Unauthorized", "code": 0})
        found = re.fullmatch(r"/discord/channels/(\d+)/(messages|threads)", request.path)
        if not found or found[1] not in ("100", "200", *self.threads):
            return Answer(404, {"message": "Unknown Channel", "code": 10003})
        size, seconds = self.bucket
        reset, left = self._windows.get(request.path, (request.at, 0))
        if request.at >= reset:
            reset, left = request.at + seconds, size
        if not left:
            self.refused_for_haste += 1
            return Answer(429, {"global": False}, {"retry-after": seconds})
        self._windows[request.path] = (reset, left - 1)
        answer = getattr(self, f"_discord_{found[2]}")(found[1], request)
        answer.headers = {
            "x-ratelimit-remaining": left - 1,
            "x-ratelimit-reset-after": f"{reset - request.at + 0.0005:.3f}",
        }
        return answer

    def _discord_messages(self, channel, request):
        body = request.body
        content, nonce = body["content"], body.get("nonce", "")
        if not content.strip() or len(content) > 2000 or len(nonce) > 25:
            return Answer(400, {"message": "Invalid Form Body", "code": 50035})
        if not (body.get("enforce_nonce") and nonce in self._nonces):
            self.messages.append(Message(channel, content, request))
            self._nonces[nonce] = str(len(self.messages))
        return Answer(body={"id": self._nonces[nonce], "channel_id": channel})

    def _discord_threads(self, channel, request):
        body = request.body
        archives = body.get("auto_archive_duration", 60) in (60, 1440, 4320, 10080)
        if not (1 <= len(body["name"]) <= 100 and archives):
            return Answer(400, {"message": "Invalid Form Body", "code": 50035})
        self.threads.append(str(9000 + len(self.threads)))
        return Answer(201, {"id": self.threads[-1], "type": body.get("type", 12)})

    def _hook(self, request):
        secret = self.webhook_secret
        verifier = Webhook(secret if secret.startswith("whsec_") else secret.encode())
        try:
            event = verifier.verify(request.raw, request.headers)
        except WebhookVerificationError:
            return Answer(401, {"error": "bad signature"})
        thread = event["data"]["route"].get("thread")
        if event["type"] == "subagent.thread_opened":
            self.threads.append(thread)
        else:
            self.messages.append(Message(thread, event["data"]["text"], request))
        return Answer(200, "thanks")


async def until(condition):
    """Wait for something that another thread will make true, whatever trio's clock does."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        await trio.sleep(0.005)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_POST(self):
        size = int(self.headers["content-length"])
        raw = self.rfile.read(size)
        headers = {name.lower(): value for name, value in self.headers.items()}
        if len(raw) < size or not (answer := self.server.services.answer(self.path, headers, raw)):
            return
        body = json.dumps(answer.body).encode()
        with suppress(ConnectionError):
            self.send_response_only(answer.status)
            for name, value in {"content-length": len(body), **answer.headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)
