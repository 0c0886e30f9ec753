"""A loopback HTTP server that gives a fixed sequence of responses."""

import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from types import SimpleNamespace


@contextmanager
def serve_responses(*responses, tls_context=None):
    """Answer with each (status, text or JSON body) in turn, then repeat the last. `requests` has (path, headers)."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            status, body = responses[min(len(requests), len(responses) - 1)]
            requests.append((self.path, self.headers))
            content = (body if isinstance(body, str) else json.dumps(body)).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def do_POST(self):
            self.do_GET()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            scheme = "https" if tls_context else "http"
            yield SimpleNamespace(url=f"{scheme}://127.0.0.1:{server.server_port}", requests=requests)
        finally:
            server.shutdown()
