"""An HTTP CONNECT proxy on loopback that tunnels to a fixed port, ignoring the requested host."""

import select
import socket
import socketserver

from tests.support.loopback import LoopbackServer


class _TunnelHandler(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.connect_requests.append(self.request.recv(4096).decode())
        self.request.sendall(self.server.connect_response)
        with socket.create_connection(("127.0.0.1", self.server.target_port)) as target_socket:
            peer_sockets = {self.request: target_socket, target_socket: self.request}
            while data := (ready_socket := select.select(peer_sockets, [], [])[0][0]).recv(65536):
                peer_sockets[ready_socket].sendall(data)


def start_tunnel_proxy(target_port):
    """Start a proxy that tunnels to `target_port` on loopback, and return the server.

    The server records each CONNECT request, and sends the same configurable response to each.
    """
    server = LoopbackServer(_TunnelHandler)
    server.target_port = target_port
    server.connect_requests = []
    server.connect_response = b"HTTP/1.1 200 Connection established\r\n\r\n"
    return server
