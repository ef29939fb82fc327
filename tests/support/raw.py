"""Requests in Kafka's protocol itself, which the client has no way to send."""

import socket
import struct
import time


def _crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def _sized(data):
    """After its length, as a zigzag varint."""
    size = 2 * len(data)
    return bytes([size] if size < 128 else [size & 127 | 128, size >> 7]) + data


def produce_with_header(address, topic, value, name):
    """To partition 0, with a header whose name need not be UTF-8."""
    record = _sized(b"\0\0\0\1" + _sized(value) + b"\2" + _sized(name) + _sized(b"value"))
    now = round(1000 * time.time())
    checked = struct.pack(">hiqqqhii", 0, 0, now, now, -1, -1, -1, 1) + record
    batch = struct.pack(">qiibI", 0, len(checked) + 9, -1, 2, _crc32c(checked)) + checked
    head = struct.pack(">hhihhhiih", 0, 3, 1, -1, -1, -1, 30_000, 1, len(topic))
    _send(address, head + topic.encode() + struct.pack(">iii", 1, 0, len(batch)) + batch)


def reassign(address, topic, node):
    """Starts to move partition 0 to that broker alone. Compact arrays and strings count one more than they hold."""
    head = struct.pack(">hhihbi", 45, 0, 1, -1, 0, 30_000)
    name = bytes([2, len(topic) + 1]) + topic.encode()
    _send(address, head + name + struct.pack(">bibibbb", 2, 0, 2, node, 0, 0, 0))


def _send(address, request):
    host, port = address.rsplit(":", 1)
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(struct.pack(">i", len(request)) + request)
        assert connection.recv(1024)
