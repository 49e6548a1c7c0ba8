"""Two children browse at once, with the manual's Playwright server. Run it only in a namespace.

It prints what each child's model was sent, and which of the browsers' processes are left.
"""

import io
import json
import re
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import json5
import PIL.Image
import psutil
import trio

from subagents import open_supervisor
from subagents.testing import ScriptedModel, call

MANUAL = (Path(__file__).parents[2] / "docs/child-tools.md").read_text()


class Shop(BaseHTTPRequestHandler):
    def do_GET(self):
        colour = self.path.strip("/")
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()
        button = f"<button onclick=\"this.innerText='Bought {colour}'\">Buy</button>"
        self.wfile.write(f'<body style="background: {colour}">{button}'.encode())

    def log_message(self, *_):
        pass


def browser_processes():
    found = psutil.process_iter(["name", "status", "cmdline"])
    running = (p for p in found if p.info["status"] != psutil.STATUS_ZOMBIE)
    return [p.pid for p in running if re.search("chrom|playwright", " ".join(p.info["cmdline"]))]


async def main(folder):
    shop = ThreadingHTTPServer(("127.0.0.1", 0), Shop)
    threading.Thread(target=shop.serve_forever, daemon=True).start()
    [example] = re.findall(r"```json5\n(\{\n  mcp:.*?)```", MANUAL, re.DOTALL)
    server = json5.loads(example)["mcp"]["servers"]["browser"]
    # In place of a download by npx, and of Chrome.
    options = [*server["args"][2:], "--no-sandbox", "--executable-path", shutil.which("chromium")]
    server |= {"command": "playwright-mcp", "args": options, "cwd": folder}
    server["connectionTimeoutMs"] = 120_000
    arrived, both_arrived, seen = set(), trio.Event(), {}

    def visit(request):
        url = f"http://127.0.0.1:{shop.server_port}/{request.messages[0].text}"
        return call("browser__browser_navigate", url=url)

    async def look(request):
        """Not before both have opened their pages, which one browser couldn't show at once."""
        arrived.add(request.session_key)
        if len(arrived) == 2:
            seen["while browsing"] = browser_processes()
            both_arrived.set()
        await both_arrived.wait()
        return call("browser__browser_snapshot")

    def buy(request):
        [reference] = re.findall(r'button "Buy" \[ref=(\w+)', request.messages[-1].text)
        return [call("browser__browser_click", target=reference), call("browser__browser_snapshot")]

    def report(request):
        [image] = request.messages[-1].images
        pixel = PIL.Image.open(io.BytesIO(image.data)).convert("RGB").getpixel((300, 300))
        return json.dumps({"page": request.messages[-3].text, "pixel": pixel})

    model = ScriptedModel(visit, look, buy, call("browser__browser_take_screenshot"), report)
    config = {"mcp": {"servers": {"browser": server}}}
    async with open_supervisor(config, models={"test/m": model}) as supervisor:
        me = supervisor.requester()
        runs = {
            colour: await me.spawn(colour, run_timeout_seconds=240) for colour in ("red", "blue")
        }
        for colour, run in runs.items():
            outcome = await run.wait()
            assert outcome.status == "success", (outcome, model.requests[-1].messages)
            seen[colour] = json.loads(outcome.result)
        seen["afterwards"] = browser_processes()
    print(json.dumps(seen))


if __name__ == "__main__":
    trio.run(main, sys.argv[1])
