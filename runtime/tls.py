"""The TLS policy of every outgoing connection that Python makes."""

import ssl


def create_client_context(ca_file: str | None = None) -> ssl.SSLContext:
    """Verify the chain and the host name, against `ca_file` or else the system's trust store and `SSL_CERT_FILE`."""
    context = ssl.create_default_context(cafile=ca_file)
    # Strict mode rejects certificates that librdkafka and Java accept, such as one without an Authority Key Identifier.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
