"""Servers on loopback that stand for the internet, and for the user's own proxy."""

import base64
import os
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.command, self.path, self.headers, body))
        status, headers, content = self.server.answer(self, body)
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def do_CONNECT(self):
        """The tunnel leads back here, so the next request is the client's own."""
        self.server.seen.append((self.command, self.path, self.headers, b""))
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")


@contextmanager
def web_server(answer=lambda request, body: (200, {}, b"SERVED")):
    """`answer` gives the status, headers and body. The server's `seen` lists the requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.seen, server.port, server.daemon_threads = answer, [], server.server_port, True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


class User:
    """A person who gives the same answer each time, and remembers what was `asked`."""

    def __init__(self, answer=True):
        self.answer, self.asked = answer, []

    def __call__(self, asked):
        self.asked.append(asked)
        return self.answer

    @property
    def permits(self):
        return [permit for asked in self.asked for permit in asked.permits]


def git_remote(folder, login):
    """An `answer` that serves the repositories in a folder, to whoever gives this NAME:PASSWORD."""

    def answer(request, body):
        if request.headers["Authorization"] != f"Basic {base64.b64encode(login.encode()).decode()}":
            return 401, {"WWW-Authenticate": 'Basic realm="git"'}, b""
        path, _, query = request.path.partition("?")
        env = {"GIT_PROJECT_ROOT": str(folder), "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "ada", "PATH": os.defpath}
        env |= {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": request.command}
        env["CONTENT_TYPE"] = request.headers.get("Content-Type", "")
        output = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True).stdout
        head, _, content = output.partition(b"\r\n\r\n")
        return 200, dict(line.split(": ", 1) for line in head.decode().splitlines()), content

    return answer
