"""Servers on loopback: nginx and rclone, a relay that can misbehave, and a scripted one."""

import contextlib
import http.server
import os
import re
import select
import shutil
import socket
import socketserver
import subprocess
import threading
import time
import urllib.parse
import zlib

import pytest

HOST = "127.0.0.1"

_NGINX = """
daemon off; master_process off; pid {state}/pid; error_log stderr;
events {{}}
http {{
  access_log off;
  client_body_temp_path {state}; proxy_temp_path {state}; fastcgi_temp_path {state};
  uwsgi_temp_path {state}; scgi_temp_path {state};
  server {{
    listen {host}:{port};
    root {root};
    location /whole/ {{ alias {root}/; max_ranges 0; }}
    location /moved/ {{ absolute_redirect off; rewrite ^/moved/(.*) /$1 redirect; }}
    location /private/ {{
      alias {root}/;
      if ($http_authorization != "Bearer key") {{ return 403; }}
    }}
    location /broken/ {{ return 503; }}
  }}
}}
"""


def _program(name, remedy):
    found = shutil.which(name)
    if found is None:
        assert name not in os.environ.get("TENSORLIFT_TEST_REQUIRE", ""), f"{name} is required"
        pytest.skip(f"there is no {name}; {remedy}")
    return found


@contextlib.contextmanager
def _serving(command_for):
    with socket.create_server((HOST, 0)) as taken:
        port = taken.getsockname()[1]
    with subprocess.Popen(command_for(port)) as server:
        try:
            for _ in range(600):
                with contextlib.suppress(ConnectionError), socket.create_connection((HOST, port)):
                    break
                assert server.poll() is None, "the server did not start"
                time.sleep(0.05)
            yield port
        finally:
            server.kill()


def nginx(root, state):
    program = _program("nginx", "scripts/setup --test puts one in .venv/bin")

    def command(port):
        (state / "conf").write_text(_NGINX.format(root=root, state=state, host=HOST, port=port))
        return [program, "-e", "stderr", "-c", state / "conf"]

    return _serving(command)


def s3(root, state):
    """Each folder of `root` is a bucket."""
    program = _program("rclone", "conda-forge has one that serves S3, as 1.65 and later do")
    options = ["--auth-key=key,secret", "--dir-cache-time=0", "--etag-hash=", "-q"]
    options += [f"--config={state / 'rclone.conf'}", f"--cache-dir={state}"]
    return _serving(lambda port: [program, "serve", "s3", f"--addr={HOST}:{port}", *options, root])


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections on to `port`. It can cut some short, and counts what goes through."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, port):
        super().__init__((HOST, 0), None)
        self.url = f"http://{HOST}:{self.server_address[1]}"
        self.cuts = 0  # This many connections are dropped, once they have passed `cut_bytes` on.
        self.cut_bytes = 300_000
        self.sent_bytes = self.requests = self.connections = 0
        self._port, self._lock = port, threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def finish_request(self, client, _address):
        with self._lock:
            self.connections += 1
        passed = 0
        with socket.create_connection((HOST, self._port)) as server, contextlib.suppress(OSError):
            for side in (client, server):
                side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([client, server], [], [])[0][0]
                data = source.recv(1 << 16)
                with self._lock:
                    self.requests += source is client and data.startswith((b"GET ", b"HEAD "))
                    passed += len(data) * (source is server)
                    self.sent_bytes += len(data) * (source is server)
                    is_cut = self.cuts > 0 and passed > self.cut_bytes
                    self.cuts -= is_cut
                if not data or is_cut:
                    return
                (server if source is client else client).sendall(data)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Request(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        self.server.answer(self)

    do_HEAD = do_CONNECT = do_GET

    def log_message(self, *_):
        pass


class Scripted(socketserver.ThreadingTCPServer):
    """Serves ranges of `files`, unless `script(request)` returns something.

    That is a status, headers and perhaps a body; or "drop", to close the connection.
    """

    daemon_threads = True
    request_queue_size = 64

    def __init__(self):
        super().__init__((HOST, 0), _Request)
        self.url = f"http://{HOST}:{self.server_address[1]}"
        self.files = {}
        self.script = lambda _request: None
        self.seen = []  # The target and the headers of each request.
        self.sizes = []  # Of the ranges that were served.
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def answer(self, request):
        with self._lock:
            self.seen.append((request.path, request.headers))
            reply = self.script(request) or self._serve(request)
        if reply == "drop":
            request.close_connection = True
            return
        status, headers, body = (*reply, b"")[:3]
        request.send_response_only(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            request.send_header(name, value)
        request.end_headers()
        if request.command == "GET":
            request.wfile.write(body)

    def etag(self, path):
        return f'"{zlib.crc32(self.files[path][:4096])}"'

    def _serve(self, request):
        path = urllib.parse.unquote(urllib.parse.urlsplit(request.path).path)
        data = self.files.get(path)
        if data is None:
            return 404, {}
        headers = {"ETag": self.etag(path)}
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
        if asked is None:
            return 200, headers, data
        start, end = int(asked[1]), min(int(asked[2]) + 1, len(data))
        self.sizes.append(end - start)
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        return 206, headers, memoryview(data)[start:end]

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
