"""A loopback TCP proxy that drops each connection after a random number of bytes."""

import contextlib
import random
import select
import socket
import socketserver
import threading


class LossyProxy(socketserver.ThreadingTCPServer):
    """Forwards connections from `address` to `target_address`, on daemon threads."""

    daemon_threads = True
    # A connection's byte count before its drop is exponentially distributed with this mean.
    mean_connection_bytes = 1 << 20

    def __init__(self, target_address: str, seed: int) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        host, port = target_address.rsplit(":", 1)
        self._target = host, int(port)
        self._rng = random.Random(seed)
        self.address = f"127.0.0.1:{self.socket.getsockname()[1]}"
        self.drop_count = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def filter_response(self, data: bytes) -> bytes:
        """Returns the bytes to send to the client for `data` from the server. Tests override it."""
        return data

    def finish_request(self, request: object, client_address: object) -> None:
        """Forwards one connection. `socketserver` passes the client's socket as `request`."""
        assert isinstance(request, socket.socket)
        remaining_bytes = self._rng.expovariate(1 / self.mean_connection_bytes)
        with contextlib.suppress(OSError), socket.create_connection(self._target) as server:
            for connection in (request, server):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([request, server], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                if (remaining_bytes := remaining_bytes - len(data)) < 0:
                    self.drop_count += 1
                    return
                if source is server:
                    request.sendall(self.filter_response(data))
                else:
                    server.sendall(data)
