"""A forward proxy on loopback. Whatever host it is asked for, it connects to one given port."""

import base64
import select
import socket
import socketserver
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class Proxy(socketserver.ThreadingTCPServer):
    """`heads` has each request's line and headers. With `login`, others get a 407."""

    daemon_threads = True

    def __init__(self, provider_url, *, login=None, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.heads, self.login, self.port = [], login, urlsplit(provider_url).port
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        client, proxy, received = self.request, self.server, b""
        while b"\r\n\r\n" not in received:
            if not (more := client.recv(65536)):
                return
            received += more
        proxy.heads.append(received.partition(b"\r\n\r\n")[0].decode())
        if proxy.login and base64.b64encode(proxy.login.encode()) not in received:
            client.sendall(b"HTTP/1.1 407 Who are you\r\ncontent-length: 0\r\n\r\n")
            return
        with socket.create_connection(("127.0.0.1", proxy.port)) as server, suppress(OSError):
            method, url, rest = received.split(b" ", 2)
            if method == b"CONNECT":
                client.sendall(b"HTTP/1.1 200 Connected\r\n\r\n")
            else:
                server.sendall(b" ".join([method, urlsplit(url).path, rest]))
            while data := (ready := select.select([client, server], [], [])[0][0]).recv(65536):
                (server if ready is client else client).sendall(data)
