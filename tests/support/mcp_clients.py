"""Has a real MCP client, set up as the manual says, spawn a child and read all of its result.

Run it, only in a namespace, with the client's name and a folder. It prints what the model was sent.
"""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.provider import Provider, Reply

RESULT = "".join(f'{number}: "naïve" 日本語\n' for number in range(1500)).strip()
MANUAL = (Path(__file__).parents[2] / "docs/delegating.md").read_text()


def next_move(names, outputs):
    """The parent model: a tool's name and arguments, or its last words."""
    spawn, manage = (
        next((name for name in names if name.endswith(end)), None)
        for end in ("sessions_spawn", "_subagents" if "subagents" not in names else "subagents")
    )
    if not spawn:
        return "No tools."
    if not outputs:
        return spawn, {"task": "Write it all.", "label": "writer"}
    if len(outputs) == 1:
        return manage, {"action": "wait"}
    if more := re.search(r'"nextOffset": ?(\d+)', outputs[-1]):
        return manage, {"action": "result", "target": "writer", "offset": int(more[1])}
    return "Done."


def chat(body):
    names = [tool["function"]["name"] for tool in body.get("tools", ())]
    outputs = [m["content"] for m in body["messages"] if m["role"] == "tool"]
    if isinstance(move := next_move(names, outputs), str):
        delta, finish = {"content": move}, "stop"
    else:
        function = {"name": move[0], "arguments": json.dumps(move[1])}
        call = {"index": 0, "id": f"c{len(outputs)}", "type": "function", "function": function}
        delta, finish = {"tool_calls": [call]}, "tool_calls"
    return outputs, [{"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}]


def responses(body):
    spaces = {t["name"]: space["name"] for space in body["tools"] for t in space.get("tools", ())}
    outputs = [item["output"] for item in body["input"] if "output" in item]
    outputs = [o if isinstance(o, str) else "".join(p["text"] for p in o) for o in outputs]
    if isinstance(move := next_move(spaces, outputs), str):
        content = [{"type": "output_text", "text": move}]
        item = {"type": "message", "role": "assistant", "content": content}
    else:
        item = {"type": "function_call", "call_id": f"c{len(outputs)}", "name": move[0]}
        item |= {"namespace": spaces[move[0]], "arguments": json.dumps(move[1])}
    done = {"type": "response.completed", "response": {"id": "r"}}
    return outputs, [{"type": "response.output_item.done", "item": item}, done]


def gemini(body):
    names = [f["name"] for t in body.get("tools", ()) for f in t.get("functionDeclarations", ())]
    parts = [part for content in body["contents"] for part in content["parts"]]
    answers = [p["functionResponse"]["response"] for p in parts if "functionResponse" in p]
    outputs = [answer.get("output") or json.dumps(answer) for answer in answers]
    if isinstance(move := next_move(names, outputs), str):
        part = {"text": move}
    else:
        part = {"functionCall": {"name": move[0], "args": move[1]}}
    content = {"role": "model", "parts": [part]}
    return outputs, [{"candidates": [{"content": content, "finishReason": "STOP"}]}]


class ParentModel(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        speak = gemini if "contents" in body else responses if "input" in body else chat
        outputs, events = speak(body)
        self.server.outputs = max(self.server.outputs, outputs, key=len)
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.wfile.write("".join(f"data: {json.dumps(event)}\n\n" for event in events).encode())

    def log_message(self, *_):
        pass


def set_up_codex(entry, url):
    settings = f"""
        model = "m"
        model_provider = "scripted"
        check_for_update_on_startup = false
        analytics.enabled = false
        model_providers.scripted = {{ name = "s", base_url = "{url}/v1", wire_api = "responses" }}
    """
    return ".codex/config.toml", settings + entry, {}, ["exec", "--skip-git-repo-check"]


def set_up_opencode(entry, url):
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}}
    settings = {"model": "s/m", "provider": {"s": provider | {"models": {"m": {}}}}}
    off = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    variables = {f"OPENCODE_DISABLE_{feature}": "1" for feature in off}
    text = json.dumps(settings | json.loads(entry))
    return ".config/opencode/opencode.json", text, variables, ["run"]


def set_up_gemini(entry, url):
    security = {"auth": {"selectedType": "gemini-api-key"}, "folderTrust": {"enabled": False}}
    settings = {"security": security, "privacy": {"usageStatisticsEnabled": False}}
    variables = {"GEMINI_API_KEY": "none", "GOOGLE_GEMINI_BASE_URL": url}
    text = json.dumps(settings | json.loads(entry))
    return ".gemini/settings.json", text, variables, ["--model", "gemini-2.5-flash", "--prompt"]


def main(name, folder, tools="{}", omitted=None):
    """`tools` is the config's section of that name. Lines with `omitted` leave the entry."""
    home, work, config = (Path(folder, each) for each in ("home", "work", "subagents.json5"))
    work.mkdir()
    entry = re.search(rf"(?is)\*\*{name}.*?```\w+\n(.*?)```", MANUAL)[1]
    entry = entry.replace("/path/to/venv", sys.prefix).replace("/path/to", folder)
    entry = "\n".join(line for line in entry.split("\n") if not omitted or omitted not in line)
    parent = ThreadingHTTPServer(("127.0.0.1", 0), ParentModel)
    parent.outputs = []
    threading.Thread(target=parent.serve_forever, daemon=True).start()
    set_up = {"codex": set_up_codex, "opencode": set_up_opencode, "gemini": set_up_gemini}[name]
    path, text, variables, arguments = set_up(entry, f"http://127.0.0.1:{parent.server_port}")
    (home / path).parent.mkdir(parents=True)
    (home / path).write_text(text)
    variables |= {"HOME": str(home), "PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
    # The child is slow enough for a wait to report progress.
    with Provider(lambda _: Reply(RESULT, delay=3)) as children:
        config.write_text(json.dumps(children.config() | {"tools": json.loads(tools)}))
        streams = {"stdin": subprocess.DEVNULL, "stdout": sys.stderr}
        subprocess.run([name, *arguments, "Go."], cwd=work, env=variables, timeout=240, **streams)
    print(json.dumps(parent.outputs))


if __name__ == "__main__":
    main(*sys.argv[1:])
