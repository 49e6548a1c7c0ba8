"""Chromium and Firefox from PATH, set up to reach nothing but loopback."""

import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import httpx2
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium")
FIREFOX = shutil.which("firefox-esr")
GECKODRIVER = shutil.which("geckodriver")
_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-first-run",
]


@contextmanager
def open_browser():
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS) as browser,
    ):
        yield browser


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return result


@contextmanager
def listening(command, port):
    """Runs a program, from when it accepts connections on `port`."""

    def accepts():
        assert process.poll() is None, f"{command[0]} has exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command) as process:
        try:
            eventually(accepts)
            yield
        finally:
            process.terminate()


class Firefox:
    """The little of WebDriver that the tests need. Playwright can't drive a stock Firefox."""

    def __init__(self, http, session):
        self._http, self._session = http, session

    def command(self, path, **body):
        response = self._http.post(f"/session/{self._session}/{path}", json=body)
        assert response.is_success, response.text
        return response.json()["value"]

    def evaluate(self, expression, *args):
        return self.command("execute/sync", script=f"return {expression}", args=args)

    def wait_for(self, selector, text=""):
        shown = "[...document.querySelectorAll(arguments[0])].find((node) => "
        shown += "node.checkVisibility() && node.textContent.includes(arguments[1]))"
        [element] = eventually(lambda: self.evaluate(shown, selector, text)).values()
        return element

    def click(self, selector, text=""):
        self.command(f"element/{self.wait_for(selector, text)}/click")

    def type(self, selector, keys):
        self.command(f"element/{self.wait_for(selector)}/value", text=keys)


@contextmanager
def open_firefox():
    port = free_port()
    driver = [GECKODRIVER, f"--port={port}", "--websocket-port=0", "--log=fatal"]
    with (
        socket.socket() as dead_end,
        listening(driver, port),
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http,
    ):
        # All but loopback goes to a proxy that accepts nothing.
        dead_end.bind(("127.0.0.1", 0))
        proxy = f"127.0.0.1:{dead_end.getsockname()[1]}"
        prefs = {"network.dns.disabled": True, "network.proxy.failover_direct": False}
        prefs["network.proxy.allow_bypass"] = False
        wanted = {
            "proxy": {"proxyType": "manual", "httpProxy": proxy, "sslProxy": proxy},
            "moz:firefoxOptions": {"binary": FIREFOX, "args": ["-headless"], "prefs": prefs},
        }
        response = http.post("/session", json={"capabilities": {"alwaysMatch": wanted}})
        assert response.is_success, response.text
        session = response.json()["value"]["sessionId"]
        try:
            yield Firefox(http, session)
        finally:
            http.delete(f"/session/{session}")
