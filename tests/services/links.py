"""A link that a test can watch and break."""

import socket
import threading
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace


@contextmanager
def link(address, cut_at=None):
    """A proxy that counts the bytes that cross it, and breaks once when it has carried so many."""
    seen = SimpleNamespace(bytes=0, cuts=0)

    def carry(source, sink):
        with suppress(OSError):
            while piece := source.recv(2**16):
                seen.bytes += len(piece)
                if cut_at and seen.bytes > cut_at and not seen.cuts:
                    seen.cuts += 1
                    break
                sink.sendall(piece)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def accept(stack):
        with suppress(OSError):
            while near := stack.enter_context(port.accept()[0]):
                far = stack.enter_context(socket.create_connection(address.split(":")))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=carry, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as port, ExitStack() as stack:
        threading.Thread(target=accept, args=[stack], daemon=True).start()
        seen.address = f"127.0.0.1:{port.getsockname()[1]}"
        yield seen
        port.shutdown(socket.SHUT_RDWR)
