"""Loopback servers that speak raw bytes: a receiver that may misbehave, TLS, and a proxy."""

import re
import select
import socket
import ssl
import threading
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from socketserver import ThreadingTCPServer

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"


@contextmanager
def raw_server(answer, tls=None):
    """Calls `answer(connection, head)` for each request, and hangs up unless it returns True."""

    def handle(connection, address, server):
        server.connections += 1
        with suppress(OSError):
            if tls:
                connection = tls.wrap_socket(connection, server_side=True)
            with connection, connection.makefile("rb") as stream:
                while head := _read_request(stream):
                    server.heads.append(head)
                    if answer(connection, head) is not True:
                        break

    with ThreadingTCPServer(("127.0.0.1", 0), handle) as server:
        server.daemon_threads = True
        server.heads, server.connections, server.port = [], 0, server.server_address[1]
        server.url = f"http://127.0.0.1:{server.port}/"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def says(data):
    return lambda connection, head: connection.sendall(data)


def as_proxy(connection, head):
    """Tunnels a CONNECT to that port of loopback, and answers any other request itself."""
    connection.sendall(OK)
    if tunnel := re.match(r"CONNECT \S+:(\d+) ", head):
        with socket.create_connection(("127.0.0.1", int(tunnel[1]))) as upstream:
            other = {connection: upstream, upstream: connection}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(65536):
                other[source].sendall(data)


def local_tls(folder, name):
    """Return a new CA's file, and a server context with its certificate for `name`."""
    ca_key, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    signs_certificates = x509.KeyUsage(*[False] * 5, True, True, False, False)
    ca = _certify("test CA", ca_key, ca_key, x509.BasicConstraints(True, 0), signs_certificates)
    leaf = _certify(name, key, ca_key, x509.SubjectAlternativeName([x509.DNSName(name)]))
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "ca.pem").write_bytes(ca)
    (folder / "server.pem").write_bytes(leaf + private)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem")
    return folder / "ca.pem", context


def _certify(subject, key, ca_key, *extensions):
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string("CN=test CA"),
        subject_name=x509.Name.from_rfc4514_string(f"CN={subject}"),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(hours=1),
        not_valid_after=now + timedelta(hours=1),
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=True)
    for identifier in (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
    ):
        builder = builder.add_extension(identifier, critical=False)
    return builder.sign(ca_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _read_request(stream):
    head = ""
    while (line := stream.readline()).strip():
        head += line.decode()
    if length := re.search(r"(?im)^content-length: (\d+)", head):
        stream.read(int(length[1]))
    return head
