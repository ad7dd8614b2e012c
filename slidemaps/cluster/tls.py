"""Keep the failure of one TLS connection from closing other connections of its thread.

When a system call fails, as in a write to a killed worker, Python leaves the error in
OpenSSL's per-thread queue. It then raises that error again for the next non-blocking read of any
other socket, and dask closes that healthy connection. See python/cpython#148594.
"""

import contextlib
import ssl
from collections.abc import Iterator
from typing import Any


def isolate_tls_errors() -> None:
    """Apply the workaround to all TLS sockets that this process creates from now on."""
    ssl.SSLContext.sslsocket_class = _ErrorClearingSocket


class _ErrorClearingSocket(ssl.SSLSocket):
    def do_handshake(self, *arguments: Any, **options: Any) -> None:
        with _clear_error_queue_on_failure():
            super().do_handshake(*arguments, **options)

    def read(self, *arguments: Any, **options: Any) -> Any:
        with _clear_error_queue_on_failure():
            return super().read(*arguments, **options)

    def send(self, *arguments: Any, **options: Any) -> int:
        with _clear_error_queue_on_failure():
            return super().send(*arguments, **options)


@contextlib.contextmanager
def _clear_error_queue_on_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not isinstance(error, ssl.SSLError):  # Python clears the queue for an SSLError
            with contextlib.suppress(ssl.SSLError):  # so cause one: `ssl` has no ERR_clear_error
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("no such cipher")
        raise
