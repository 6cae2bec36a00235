"""A gevent worker that sends a response with one system call. gunicorn sends its headers and its body separately."""

import socket
from typing import Any, override

from gunicorn.workers.ggevent import GeventWorker


class _BufferedSocket:
    """Collects what `sendall` receives. `100 Continue` is not delayed, because gunicorn writes it with `send`."""

    def __init__(self, client_socket: socket.socket) -> None:
        self.chunks: list[bytes] = []
        self.sendall = self.chunks.append
        self._client_socket = client_socket

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client_socket, name)


class SingleWriteWorker(GeventWorker):
    """It cannot stream a response. Every response of the applications is complete before it is sent."""

    @override
    def handle_request(self, listener_name: Any, req: Any, sock: Any, addr: Any) -> Any:
        buffered_socket: Any = _BufferedSocket(sock)
        try:
            return super().handle_request(listener_name, req, buffered_socket, addr)
        finally:  # gunicorn raises `StopIteration` after the last response of a connection.
            if buffered_socket.chunks:
                sock.sendall(b"".join(buffered_socket.chunks))
