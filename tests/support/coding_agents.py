"""Real ACP agents, set up to use a scripted model on loopback and to phone nobody."""

import itertools
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.cluster import is_isolated

COMMANDS = {
    "claude": ["claude-agent-acp"],
    "codex": ["codex-acp"],
    "gemini": ["gemini", "--acp"],
    "opencode": ["opencode", "acp"],
}

_serial = itertools.count()


class Shell(str):
    """A reply that runs this command, in whichever tool the agent has for that."""


def configure(name, home, url):
    """Write the agent's own settings, and give its entry for `acp.agents`."""
    assert is_isolated(), "other makers' agents run only where there is no network"
    files, env = {}, {"DO_NOT_TRACK": "1", "SHELL": "/bin/bash", "TMPDIR": str(home)}
    if name == "claude":
        env |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "x"}
        env |= {"ANTHROPIC_MODEL": "claude-sonnet-4-5", "DISABLE_AUTOUPDATER": "1"}
        env |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    elif name == "codex":
        files[".codex/config.toml"] = (
            'model = "m"\nmodel_provider = "test"\ncheck_for_update_on_startup = false\n'
            "analytics.enabled = false\nfeedback.enabled = false\n"
            f'model_providers.test = {{ name = "test", base_url = "{url}/v1" }}\n'
        )
    elif name == "gemini":
        env |= {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": "x"}
        files[".gemini/settings.json"] = {
            "model": {"name": "gemini-2.5-flash"},
            "security": {
                "auth": {"selectedType": "gemini-api-key"},
                "folderTrust": {"enabled": False},
            },
            "privacy": {"usageStatisticsEnabled": False},
            "general": {"enableAutoUpdate": False},
        }
    else:
        for feature in ("AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "MODELS_FETCH"):
            env[f"OPENCODE_DISABLE_{feature}"] = "1"
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{url}/v1", "apiKey": "x"},
            "models": {
                "m": {
                    "cost": {"input": 3, "output": 15},
                    "limit": {"context": 200_000, "output": 8000},
                }
            },
        }
        files[".config/opencode/opencode.json"] = {
            "provider": {"test": provider},
            "enabled_providers": ["test"],
            "model": "test/m",
            "permission": {"bash": "ask", "edit": "ask"},
        }
    for path, content in files.items():
        (home / path).parent.mkdir(parents=True, exist_ok=True)
        (home / path).write_text(content if isinstance(content, str) else json.dumps(content))
    return {"command": COMMANDS[name][0], "args": COMMANDS[name][1:], "env": env}


@contextmanager
def scripted_model():
    """A server whose `respond(request_text)` gives text, a `Shell`, or None to say nothing ever.

    Every reply is said to take 100 tokens in and 10 out.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url, server.closing = f"http://127.0.0.1:{server.server_port}", threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        text = self.rfile.read(int(self.headers["content-length"])).decode()
        ending = self.path.partition("?")[0].replace(":", "/").rpartition("/")[2]
        if ending not in _PROTOCOLS:
            return self.send_error(404)
        # A request with no tools is a side job, such as naming the session.
        reply = self.server.respond(text) if json.loads(text).get("tools") else "A title"
        if reply is None:
            return self.server.closing.wait()
        with suppress(OSError):
            self.send_response(200)
            self.send_header("content-type", "text/event-stream")
            self.end_headers()
            for event in _PROTOCOLS[ending](reply, f"id{next(_serial)}"):
                kind = f"event: {event['type']}\n" if "type" in event else ""
                self.wfile.write(f"{kind}data: {json.dumps(event)}\n\n".encode())
        return None

    def log_message(self, *_):
        pass


def _arguments(command):
    return {"command": command, "description": "A step of the test"}


def _chat(reply, serial):
    delta, reason = {"content": reply}, "stop"
    if isinstance(reply, Shell):
        function = {"name": "bash", "arguments": json.dumps(_arguments(reply))}
        delta, reason = (
            {"tool_calls": [{"index": 0, "id": serial, "function": function}]},
            "tool_calls",
        )
    usage = {"prompt_tokens": 100, "completion_tokens": 10}
    return [{"choices": [{"index": 0, "delta": delta, "finish_reason": reason}], "usage": usage}]


def _responses(reply, serial):
    if isinstance(reply, Shell):
        asked = {
            "cmd": reply,
            "sandbox_permissions": "require_escalated",
            "justification": "A test",
        }
        item = {"type": "function_call", "call_id": serial, "name": "exec_command"}
        item["arguments"] = json.dumps(asked)
    else:
        item = {"type": "message", "id": f"msg_{serial}", "role": "assistant", "content": []}
        yield {"type": "response.output_item.added", "item": item}
        yield {"type": "response.output_text.delta", "delta": reply}
        item = item | {"content": [{"type": "output_text", "text": reply}]}
    yield {"type": "response.output_item.done", "item": item}
    usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
    yield {"type": "response.completed", "response": {"id": serial, "usage": usage}}


def _messages(reply, serial):
    block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": reply}
    if isinstance(reply, Shell):
        block = {"type": "tool_use", "id": f"toolu_{serial}", "name": "Bash", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(_arguments(reply))}
    message = {"id": f"msg_{serial}", "type": "message", "role": "assistant", "content": []}
    message |= {"model": "claude-sonnet-4-5", "usage": {"input_tokens": 100, "output_tokens": 0}}
    end = {"stop_reason": "tool_use" if isinstance(reply, Shell) else "end_turn"}
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": end, "usage": {"output_tokens": 10}},
        {"type": "message_stop"},
    ]


def _gemini(reply, _):
    part = {"text": reply}
    if isinstance(reply, Shell):
        part = {"functionCall": {"name": "run_shell_command", "args": _arguments(reply)}}
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 10, "totalTokenCount": 110}
    return [{"candidates": [candidate], "usageMetadata": usage}]


_PROTOCOLS = {
    "completions": _chat,
    "responses": _responses,
    "messages": _messages,
    "streamGenerateContent": _gemini,
}
