"""A TCP proxy on loopback that simulates network faults."""

import select
import socket
import threading
from contextlib import suppress
from enum import StrEnum, auto
from urllib.parse import urlsplit

MODE_POLL_INTERVAL_SECONDS = 0.02
RECEIVE_BUFFER_BYTES = 64 * 1024


class ProxyMode(StrEnum):
    FORWARD = auto()
    DISCONNECT = auto()  # Close existing and new connections.
    BLACKHOLE = auto()  # Keep connections open, and discard their data.


def build_multi_host_url(first_url, second_url):
    """Return `second_url` with the host and port of `first_url` before its own."""
    first, second = urlsplit(first_url), urlsplit(second_url)
    second_address = f"{second.hostname}:{second.port}"
    return second_url.replace(second_address, f"{first.hostname}:{first.port},{second_address}")


class FaultInjectionProxy:
    """Proxies the host and port of `target_url`. Clients connect to `url`, and the test assigns `mode`."""

    def __init__(self, target_url):
        self.mode = ProxyMode.FORWARD
        target = urlsplit(target_url)
        self._target_address = (target.hostname, target.port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        _, port = self._listener.getsockname()
        self.url = target_url.replace(f"{target.hostname}:{target.port}", f"127.0.0.1:{port}")
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def redirect_to(self, target_url):
        """Close the existing connections and forward new ones to `target_url`, as when a virtual IP address moves."""
        target = urlsplit(target_url)
        self._target_address = (target.hostname, target.port)

    def close(self):
        self.mode = ProxyMode.DISCONNECT
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._forward_connection, args=[client], daemon=True).start()

    def _forward_connection(self, client):
        # A blackholed connection never recovers, as after a failover. Only new connections are forwarded again.
        is_blackholed = False
        target_address = self._target_address
        with suppress(OSError), client, socket.create_connection(target_address) as server:
            while self.mode != ProxyMode.DISCONNECT and target_address == self._target_address:
                readable_sockets, _, _ = select.select([client, server], [], [], MODE_POLL_INTERVAL_SECONDS)
                if self.mode == ProxyMode.BLACKHOLE:
                    is_blackholed = True
                for source in readable_sockets:
                    data = source.recv(RECEIVE_BUFFER_BYTES)
                    if not data:
                        return
                    if not is_blackholed:
                        destination = server if source is client else client
                        destination.sendall(data)
