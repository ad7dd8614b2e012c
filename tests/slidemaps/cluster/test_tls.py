"""A failed TLS connection must not affect the other connections of its thread."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import Security

from slidemaps.cluster.tls import isolate_tls_errors


def connect_tls_pair(security):
    server_context = security.get_listen_args("scheduler")["ssl_context"]
    client_context = security.get_connection_args("client")["ssl_context"]
    server_socket, client_socket = socket.socketpair()
    with ThreadPoolExecutor(1) as pool:
        server = pool.submit(server_context.wrap_socket, server_socket, server_side=True)
        return client_context.wrap_socket(client_socket), server.result()


def test_a_broken_pipe_is_not_raised_again_on_another_connection():
    isolate_tls_errors()
    security = Security.temporary()
    broken_client, closed_server = connect_tls_pair(security)
    client, server = connect_tls_pair(security)
    with broken_client, client, server:
        closed_server.close()
        with pytest.raises((BrokenPipeError, ssl.SSLEOFError)):
            broken_client.send(b"request")
        server.setblocking(False)
        with pytest.raises(ssl.SSLWantReadError):
            server.recv(16)
        client.send(b"request")
        assert server.recv(16) == b"request"
