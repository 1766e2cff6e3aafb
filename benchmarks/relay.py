"""A loopback relay that adds a millisecond to each round trip: `relay.py PORT`."""

import queue
import socket
import sys
import threading
import time
from contextlib import suppress

ONE_WAY = 0.0005


def carry(source: socket.socket, sink: socket.socket) -> None:
    in_flight = queue.SimpleQueue()

    def deliver() -> None:
        with suppress(OSError):
            for due, data in iter(in_flight.get, None):
                time.sleep(max(due - time.monotonic(), 0))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    threading.Thread(target=deliver, daemon=True).start()
    with suppress(OSError):
        while data := source.recv(2**18):
            in_flight.put((time.monotonic() + ONE_WAY, data))
    in_flight.put(None)


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    while True:
        ends = listener.accept()[0], socket.create_connection(("127.0.0.1", int(sys.argv[1])))
        for pair in (ends, ends[::-1]):
            pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=carry, args=pair, daemon=True).start()
