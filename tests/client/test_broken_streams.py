"""The client behind a gRPC proxy that observes or ends its streams."""

import contextlib
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from conftest import raises_status

import attnd

UNREAD_REPLY_COUNT = 50


class Proxy(grpc.GenericRpcHandler):
    """Forwards every call to `channel`, and sets `stream_ended` when a stream ends."""

    def __init__(self, channel):
        self.channel = channel
        self.stream_ended = threading.Event()

    def forward_stream(self, method, requests, context):
        context.add_callback(self.stream_ended.set)
        yield from self.channel.stream_stream(method)(requests)

    def service(self, details):
        if details.method.endswith("/Stream"):
            forward = functools.partial(self.forward_stream, details.method)
            return grpc.stream_stream_rpc_method_handler(forward)
        return grpc.unary_unary_rpc_method_handler(
            lambda request, _: self.channel.unary_unary(details.method)(request)
        )


class RevokingProxy(Proxy):
    """Repeats the first streamed reply many times, then ends every stream as UNAUTHENTICATED."""

    has_replied = False

    def forward_stream(self, method, requests, context):
        if not self.has_replied:
            self.has_replied = True
            reply = next(super().forward_stream(method, iter([next(requests)]), context))
            yield from [reply] * UNREAD_REPLY_COUNT
        context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token was revoked")


@contextlib.contextmanager
def create_proxied_model(proxy):
    """Serves `proxy` on a loopback port, and yields a model whose client connects to that port."""
    # Without these options, the proxy would close the connection because of the client's pings.
    options = [
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.min_ping_interval_without_data_ms", 250),
    ]
    proxy_server = grpc.server(ThreadPoolExecutor(2), [proxy], options=options)
    port = proxy_server.add_insecure_port("127.0.0.1:0")
    proxy_server.start()
    try:
        # This timeout exceeds pytest's, so a call that waits for it fails the test.
        client = attnd.connect(f"127.0.0.1:{port}", timeout=3600, shared_memory=False)
        yield client.create_model("proxied", [attnd.Layer(1, 1, 16)])
    finally:
        proxy_server.stop(0).wait()


def test_stream_that_ends_with_unread_replies_reports_its_status_before_timeout(channel):
    proxy = RevokingProxy(channel)
    with create_proxied_model(proxy) as model:
        sequences = [model.open_sequence()]
        assert proxy.stream_ended.wait(60)
        with raises_status("UNAUTHENTICATED", "UNAUTHENTICATED: the token was revoked"):
            sequences += [model.open_sequence() for _ in range(UNREAD_REPLY_COUNT)]


def test_idle_stream_is_closed(channel):
    proxy = Proxy(channel)
    with create_proxied_model(proxy) as model:
        sequence = model.open_sequence()
        assert proxy.stream_ended.wait(60)
        assert sequence.min_truncate == 0
