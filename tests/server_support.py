"""A local web server that gives scripted answers."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit


@dataclass
class Answer:
    body: bytes = b""
    status: int = 200
    headers: dict = field(default_factory=dict)


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.path, self.headers))
        answers = self.server.routes.get(urlsplit(self.path).path, [Answer(status=404)])
        answer = answers.pop(0) if len(answers) > 1 else answers[0]
        self.send_response(answer.status)
        for name, value in ({"Content-Length": len(answer.body)} | answer.headers).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        return answer.body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(monkeypatch):
    """`routes` has the answers for each path, of which the last repeats. `waits` has the sleeps, which take no time."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.routes, server.requests, server.waits = {}, [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("time.sleep", server.waits.append)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
