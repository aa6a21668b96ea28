"""A shared-memory client with no validation, for sending requests that attnd's client would not."""

import mmap
import socket
import struct

import grpc
from conftest import NO_PROXY, wait_until

# The layout of a connection's message buffer, as in common/net/shm_connection.cc. The buffer has a
# request slot and then a response slot. A slot holds a flag, a header on the next cache line, and
# the serialized message. The header starts with two uint32s: a sequence number and a byte count.
SLOT_BYTES = 256 << 10
HEADER_OFFSET = 64
MESSAGE_OFFSET = 80


def request_offer(server, stubs, token=None):
    """Calls OpenChannel, whose response has the Unix socket's name and the handshake's nonces."""
    metadata = [("authorization", f"Bearer {token}")] if token else []
    with grpc.insecure_channel(server.address, [NO_PROXY]) as channel:
        stub = stubs.services.AttentionServiceStub(channel)
        return stub.OpenChannel(stubs.messages.OpenChannelRequest(), metadata=metadata)


def perform_handshake(offer, client_nonce):
    """Returns the connected socket, the server's nonce, and the file descriptors that it sent."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.settimeout(30)
    connection.connect(offer.socket.replace("@", "\0"))
    connection.send(client_nonce.encode())
    server_nonce, descriptors, *_ = socket.recv_fds(connection, 64, 2)
    return connection, server_nonce.decode(), descriptors


class RawShmClient:
    """One shared-memory connection, with its message buffer and its tensor region mapped."""

    def __init__(self, server, stubs, token=None):
        self.pb = stubs.messages
        offer = request_offer(server, stubs, token)
        self.socket, server_nonce, self.descriptors = perform_handshake(offer, offer.ticket)
        assert server_nonce == offer.proof
        self.buffer, self.region = (mmap.mmap(descriptor, 0) for descriptor in self.descriptors)
        self.request_count = 0

    def send_bytes(self, message, declared_size=None):
        """Returns the response to `message`. `declared_size` overrides the size in the header."""
        self.request_count += 1
        self.buffer[MESSAGE_OFFSET : MESSAGE_OFFSET + len(message)] = message
        size = len(message) if declared_size is None else declared_size
        struct.pack_into("I", self.buffer, HEADER_OFFSET + 4, size)
        struct.pack_into("I", self.buffer, HEADER_OFFSET, self.request_count)
        self.wake_server()

        def read_uint32(response_offset):
            return struct.unpack_from("I", self.buffer, SLOT_BYTES + response_offset)[0]

        wait_until(lambda: read_uint32(HEADER_OFFSET) == self.request_count)
        start = SLOT_BYTES + MESSAGE_OFFSET
        end = start + read_uint32(HEADER_OFFSET + 4)
        return self.pb.StreamResponse.FromString(self.buffer[start:end])

    def send_request(self, **fields):
        """Sends a StreamRequest with these fields, and returns its response."""
        return self.send_bytes(self.pb.StreamRequest(**fields).SerializeToString())

    def wake_server(self):
        self.socket.send(b"!")
