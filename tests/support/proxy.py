"""A loopback TCP proxy that cuts connections in mid-transfer."""

import contextlib
import socket
import socketserver
import threading
from urllib.parse import urlsplit


class CuttingProxy(socketserver.ThreadingTCPServer):
    """Cuts the connection that carries each ``every``-th byte, in either direction."""

    daemon_threads = True

    def __init__(self, target_url, every):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target = ("127.0.0.1", urlsplit(target_url).port)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.every, self.carried, self.cuts = every, 0, {"up": 0, "down": 0}
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(self.server.target) as far:
            threading.Thread(
                target=self.carry, args=(far, self.request, "down"), daemon=True
            ).start()
            self.carry(self.request, far, "up")

    def carry(self, source, sink, direction):
        proxy = self.server
        with contextlib.suppress(OSError):
            while block := source.recv(4096):
                proxy.carried += len(block)
                if proxy.carried > proxy.every:
                    proxy.carried = 0
                    proxy.cuts[direction] += 1
                    break
                sink.sendall(block)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
