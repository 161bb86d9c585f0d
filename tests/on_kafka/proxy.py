"""A proxy for the test broker, which can hold a request back as a slow network would."""

import socket
import struct
import threading
import time
from contextlib import suppress

TXN_OFFSET_COMMIT, END_TXN = 28, 26
_PACKET_BYTES = 32_000


def _frames(connection):
    with suppress(OSError), connection.makefile("rb") as stream:
        while len(head := stream.read(4)) == 4:
            yield head + stream.read(int.from_bytes(head, "big"))


def _advertised(host, port):
    return host.encode() + struct.pack(">i", port)


class Proxy:
    """Set `hold` to a request's API key. The next such request is kept, and its client cut off.

    With `bytes_per_second`, all connections share that rate, in each direction.
    """

    def __init__(self, broker):
        host, port = broker.split(":")
        self.hold = None
        self.bytes_per_second = None
        self._free_at, self._link = {"up": 0.0, "down": 0.0}, threading.Lock()
        self.is_down = False
        self.turned_away = 0
        self._held = None
        self._broker = host, int(port)
        self._listener = socket.create_server((host, 0))
        self._own = self._listener.getsockname()
        self._sockets = [self._listener]
        self.address = f"{host}:{self._own[1]}"
        _in_thread(self._accept)

    def deliver_held(self):
        """Returns once the broker has answered it."""
        with socket.create_connection(self._broker, timeout=30) as upstream:
            upstream.sendall(self._held)
            next(_frames(upstream))

    def go_down(self):
        """Cuts off every client, and turns them away until `is_down` is cleared."""
        self.is_down = True
        _hang_up(*self._sockets[1:])

    def close(self):
        _hang_up(*self._sockets)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                if self.is_down:
                    self.turned_away += 1
                    _hang_up(client)
                    continue
                upstream = socket.create_connection(self._broker)
                self._sockets += client, upstream
                _in_thread(self._pass_requests, client, upstream)
                _in_thread(self._pass_responses, upstream, client)

    def _pass_requests(self, client, upstream):
        with suppress(OSError):
            for frame in _frames(client):
                if int.from_bytes(frame[4:6], "big") == self.hold:
                    self._held, self.hold = frame, None
                    break
                self._send(upstream, frame, "up")
        _hang_up(client, upstream)

    def _pass_responses(self, upstream, client):
        real, own = _advertised(*self._broker), _advertised(*self._own)
        with suppress(OSError):
            for frame in _frames(upstream):
                self._send(client, frame.replace(real, own), "down")
        _hang_up(client, upstream)

    def _send(self, connection, frame, direction):
        if not (rate := self.bytes_per_second):
            connection.sendall(frame)
            return
        for at in range(0, len(frame), _PACKET_BYTES):
            packet = frame[at : at + _PACKET_BYTES]
            with self._link:
                start = max(self._free_at[direction], time.monotonic())
                arrival = self._free_at[direction] = start + len(packet) / rate
            time.sleep(max(arrival - time.monotonic(), 0))
            connection.sendall(packet)


def _hang_up(*connections):
    for connection in connections:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        connection.close()


def _in_thread(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()
