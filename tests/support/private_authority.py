"""A private certificate authority. Like many real ones, it writes no key identifiers and no key usage."""

import ipaddress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

AUTHORITY_NAME = "CN=test authority"


class CertificateFiles(NamedTuple):
    authority_path: Path
    key_and_certificate_path: Path


def create_certificate_files(directory):
    """Write a new authority's certificate, and one that it issued for 127.0.0.1, for servers and clients."""
    authority_key = ec.generate_private_key(ec.SECP256R1())
    private_key = ec.generate_private_key(ec.SECP256R1())
    constraints = x509.BasicConstraints(ca=True, path_length=None)
    alternative_name = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    files = CertificateFiles(
        authority_path=directory / "authority.pem", key_and_certificate_path=directory / "key-and-certificate.pem"
    )
    files.authority_path.write_bytes(_issue_certificate(AUTHORITY_NAME, authority_key, constraints, authority_key))
    files.key_and_certificate_path.write_bytes(
        private_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        + _issue_certificate("CN=test", private_key, alternative_name, authority_key)
    )
    return files


def _issue_certificate(subject_name, subject_key, extension, authority_key):
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name.from_rfc4514_string(subject_name))
        .issuer_name(x509.Name.from_rfc4514_string(AUTHORITY_NAME))
        .public_key(subject_key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=1))
        .add_extension(extension, critical=False)
        .sign(authority_key, hashes.SHA256())
        .public_bytes(Encoding.PEM)
    )
