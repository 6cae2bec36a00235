"""Serves a WSGI application on loopback, from a thread of the test process."""

import ssl
import threading
from contextlib import contextmanager

from werkzeug.serving import make_server

from scripts.stack.child import reserve_free_port

SHUTDOWN_POLL_INTERVAL_SECONDS = 0.02


@contextmanager
def serve_app(app, certificate_files=None):
    """Yield the server's URL, which is https if there are `certificate_files`."""
    ssl_context = None
    if certificate_files:
        ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        ssl_context.load_cert_chain(certificate_files.key_and_certificate_path)
    server = make_server("127.0.0.1", reserve_free_port(), app, threaded=True, ssl_context=ssl_context)
    threading.Thread(target=server.serve_forever, args=[SHUTDOWN_POLL_INTERVAL_SECONDS], daemon=True).start()
    try:
        yield f"{'https' if ssl_context else 'http'}://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
