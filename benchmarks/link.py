"""A simulated long-distance link on loopback: `link.py PORT SERVER_PORT`.

Every request is held for 30 ms, and every connection moves 25 MB/s at most. Connecting to
PORT + 1 gives the requests, the bytes up and the bytes down since the last time.
"""

import collections
import contextlib
import socket
import socketserver
import sys
import threading
import time

LATENCY = 0.030
BYTES_PER_SECOND = 25e6
_BURST = 0.010  # seconds of idle time that a connection may make up for
_METHODS = (b"GET ", b"HEAD ", b"PUT ", b"POST ", b"DELETE ")

traffic = collections.Counter()


class Connection(socketserver.BaseRequestHandler):
    def handle(self):
        self.last_direction = "down"
        with socket.create_connection(("127.0.0.1", int(sys.argv[2]))) as server:
            replies = threading.Thread(target=self.carry, args=(server, self.request, "down"))
            replies.start()
            self.carry(self.request, server, "up")
            replies.join()

    def carry(self, sender, receiver, direction):
        receiver.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        data, free_at = bytearray(256 * 1024), 0.0
        with contextlib.suppress(OSError):
            while count := sender.recv_into(data):
                if (self.last_direction, direction) == ("down", "up"):
                    traffic["requests"] += data.startswith(_METHODS)
                    time.sleep(LATENCY)
                self.last_direction = direction
                traffic[direction] += count
                free_at = count / BYTES_PER_SECOND + max(time.monotonic() - _BURST, free_at)
                time.sleep(max(free_at - time.monotonic(), 0))
                receiver.sendall(memoryview(data)[:count])
        with contextlib.suppress(OSError):
            receiver.shutdown(socket.SHUT_RDWR)


class Report(socketserver.BaseRequestHandler):
    def handle(self):
        figures = tuple(traffic.pop(name, 0) for name in ("requests", "up", "down"))
        self.request.sendall(b"%d %d %d" % figures)


class Listener(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    request_queue_size = 512


if __name__ == "__main__":
    relay = Listener(("127.0.0.1", int(sys.argv[1])), Connection)
    threading.Thread(target=relay.serve_forever, daemon=True).start()
    Listener(("127.0.0.1", int(sys.argv[1]) + 1), Report).serve_forever()
