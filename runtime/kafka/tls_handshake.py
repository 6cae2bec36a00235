"""A timeout for the TLS handshake. kafka-python has none, so a broker that hangs after `accept` blocks it for good."""

import ssl
import time
from typing import Any

from kafka.net.transport import KafkaSSLTransport

HANDSHAKE_TIMEOUT_SECONDS = 5

original_handshake = KafkaSSLTransport.handshake


def apply_handshake_timeout() -> None:
    """Patch kafka-python for the whole process. Further calls have no effect."""
    KafkaSSLTransport.handshake = _handshake_with_timeout


async def _handshake_with_timeout(transport: Any) -> None:
    deadline = time.monotonic() + HANDSHAKE_TIMEOUT_SECONDS
    try:
        while pending_io := _advance_handshake(transport):
            await pending_io(transport._sock, timeout_at=deadline)
    except Exception:
        transport.close()  # No connection owns the socket yet.
        raise


def _advance_handshake(transport: Any) -> Any:
    """Return the event loop's method that waits for the socket, or None if the handshake is complete."""
    try:
        transport._sock.do_handshake()
    except ssl.SSLWantReadError:
        return transport._net.wait_read
    except ssl.SSLWantWriteError:
        return transport._net.wait_write
    return None
