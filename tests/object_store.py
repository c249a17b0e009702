"""A proxy on loopback for an S3 server, which counts, delays, fails and denies requests."""

import http.client
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_HOP_HEADERS = "connection", "content-length", "expect", "transfer-encoding"


class S3Proxy(ThreadingHTTPServer):
    """`fault(method, key)` may return a status to reply with. A listing's key is its prefix."""

    daemon_threads, request_queue_size = True, 128

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port = upstream_port
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.fault, self.delay_s = lambda method, key: None, 0
        #: Each request's method and key, and the status and the size of its reply.
        self.requests = []
        self.waiting, self.most_at_once = set(), 0


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        proxy, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while self.headers["Transfer-Encoding"] and (size := int(self.rfile.readline(), 16)):
            body += self.rfile.read(size + 2)[:-2]
        if self.headers["Transfer-Encoding"]:
            self.rfile.readline()
        key = unquote(url.path).strip("/").partition("/")[2]
        key += "/" * bool(key and url.path.endswith("/"))
        key += "".join(parse_qs(url.query).get("prefix", ()))
        proxy.waiting.add(self)
        proxy.most_at_once = max(proxy.most_at_once, len(proxy.waiting))
        time.sleep(proxy.delay_s)
        proxy.waiting.remove(self)
        if status := proxy.fault(self.command, key):
            code = {403: "AccessDenied", 503: "SlowDown"}[status]
            content = f"<Error><Code>{code}</Code></Error>".encode() * (self.command != "HEAD")
            headers = [("Content-Length", str(len(content)))]
        else:
            upstream = http.client.HTTPConnection("127.0.0.1", proxy.upstream_port, timeout=60)
            sent = {k: v for k, v in self.headers.items() if k.lower() not in _HOP_HEADERS}
            upstream.request(self.command, self.path, body, sent)
            reply = upstream.getresponse()
            status, content = reply.status, reply.read()
            length = reply.getheader("Content-Length", len(content))
            headers = [pair for pair in reply.getheaders() if pair[0].lower() not in _HOP_HEADERS]
            headers.append(("Content-Length", str(length)))
            upstream.close()
        proxy.requests.append((self.command, key, status, len(content)))
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET
