"""The worker that buffers each response, as a client sees it on a socket."""

import socket
from http import HTTPStatus
from http.client import HTTPResponse

import pytest

from scripts.stack.identity import generate_uuid
from scripts.stack.process import HTTP_TIMEOUT_SECONDS

RECEIVE_BUFFER_BYTES = 65_536


@pytest.fixture
def client_socket(shared_tracker):
    with socket.create_connection(("127.0.0.1", shared_tracker.port), HTTP_TIMEOUT_SECONDS) as client_socket:
        yield client_socket


@pytest.mark.parametrize("connection_header", ["keep-alive", "close"])
def test_headers_and_body_arrive_in_one_segment(client_socket, connection_header):
    client_socket.sendall(
        f"GET /healthz HTTP/1.1\r\nHost: localhost\r\nConnection: {connection_header}\r\n\r\n".encode()
    )

    head, _, body = client_socket.recv(RECEIVE_BUFFER_BYTES).partition(b"\r\n\r\n")

    assert head.startswith(b"HTTP/1.1 200 OK")
    assert f"Content-Length: {len(body)}".encode() in head.split(b"\r\n")


def test_100_continue_is_sent_before_request_body_is_read(client_socket):
    client_socket.sendall(
        "POST /api/user-activity/sessions/heartbeat HTTP/1.1\r\nHost: localhost\r\n"
        f"X-Anonymous-Id: {generate_uuid()}\r\nContent-Length: 2\r\nExpect: 100-continue\r\n\r\n".encode()
    )
    assert client_socket.recv(RECEIVE_BUFFER_BYTES) == b"HTTP/1.1 100 Continue\r\n\r\n"

    client_socket.sendall(b"{}")

    with HTTPResponse(client_socket) as response:
        response.begin()
        assert response.status == HTTPStatus.NO_CONTENT
