"""Whom a request trusts, and which certificate it presents."""

import os
import ssl
from functools import lru_cache
from pathlib import Path
from tempfile import NamedTemporaryFile

from cryptography import x509
from cryptography.hazmat.primitives import serialization

from outbox.errors import ConfigurationError

# A context holds the system's authorities, which take most of a megabyte.
MAX_CONTEXTS = 128
_PEM = serialization.Encoding.PEM


@lru_cache(MAX_CONTEXTS)
def default_context(ca_file: Path | None) -> ssl.SSLContext:
    """Senders share it, because reading the system's authorities takes longer than a request."""
    return _new_context(ca_file)


def _new_context(ca_file: Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.set_alpn_protocols(["http/1.1"])
    if ca_file:
        try:
            context.load_verify_locations(ca_file)
        except OSError as error:
            raise ConfigurationError(
                f"OUTBOX_CA_FILE: {ca_file} must hold certificates in PEM form: {error}"
            ) from None
    return context


@lru_cache(MAX_CONTEXTS)
def own_context(ca_file: Path | None, ca: str, certificate: str, key: str) -> ssl.SSLContext:
    """The context for an endpoint's `tls` option. Making one is slow, so call it in a thread."""
    context = _new_context(ca_file)
    if ca:
        context.load_verify_locations(cadata=_certificates(ca).decode())
        # The receiver's owner may have given an intermediate authority, and not its root.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if certificate:
        context.post_handshake_auth = True  # A server may ask only once it has seen the path.
        # OpenSSL reads a key only from a file, so it goes there under a password for this moment.
        password = os.urandom(32).hex().encode()
        encrypted = serialization.load_pem_private_key(key.encode(), None).private_bytes(
            _PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(password)
        )
        with NamedTemporaryFile(buffering=0) as file:
            file.write(_certificates(certificate) + encrypted)
            context.load_cert_chain(file.name, password=password)
    return context


def _certificates(pem: str) -> bytes:
    """Without the comments that bundles have between certificates, which need not be ASCII."""
    return b"".join(one.public_bytes(_PEM) for one in x509.load_pem_x509_certificates(pem.encode()))
