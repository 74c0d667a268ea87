"""An HTTPS server on loopback for client metadata documents and JWKS."""

import json
import ssl

import trustme

from tests.support.auth_server import build_client_document
from tests.support.loopback import LoopbackHandler, LoopbackServer


class _Handler(LoopbackHandler):
    # Some test responses are delimited by closing the connection.
    protocol_version = "HTTP/1.0"

    def do_GET(self):
        host = self.server
        host.requests.append((self.path, self.headers))
        response = host.responses.get(self.path, (404, {}, b""))
        if callable(response):
            response = response(self)
        if response is not None:
            self.write_response(*response)

    def write_response(self, status, headers, body):
        if status == 200 and "ETag" in headers and self.headers["If-None-Match"] == headers["ETag"]:
            status, headers, body = 304, {}, b""
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)


class MetadataHost(LoopbackServer):
    """A server with a certificate for 127.0.0.1, localhost and docs.example.

    To trust the certificate, configure the AuthServer with this object's `ca_file`.
    """

    def __init__(self, directory):
        certificate_authority = trustme.CA()
        self.ca_file = str(directory / "metadata-host-ca.pem")
        certificate_authority.cert_pem.write_to_path(self.ca_file)
        tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        certificate_authority.issue_cert("127.0.0.1", "localhost", "docs.example").configure_cert(
            tls_context
        )
        # Maps a path to (status, headers, body), or to a function that receives the handler and
        # returns such a tuple, or None if the function has written the response.
        self.responses = {}
        self.requests = []
        super().__init__(_Handler, tls_context)

    def get_url(self, path="/client.json"):
        return self.origin + path

    def set_response(self, path, body, status=200, headers=None):
        """Serve `body` at `path`, as JSON unless `body` is bytes, and return the URL."""
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.responses[path] = status, headers or {}, content
        return self.get_url(path)

    def publish_document(self, path="/client.json", headers=None, **fields):
        """Serve a valid client metadata document with `fields`, and return the client ID."""
        return self.set_response(
            path, build_client_document(self.get_url(path), **fields), headers=headers
        )

    def count_requests(self, path="/client.json"):
        return sum(request_path == path for request_path, _ in self.requests)
