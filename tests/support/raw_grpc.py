"""Helpers that call the server through generated stubs, without the attnd client's validation."""

import grpc
import numpy as np
import pytest

METHOD_PREFIX = "/attnd.v1.AttentionService/"
STATUS_NAMES = {code.value[0]: code.name for code in grpc.StatusCode}
# Values of attnd.v1.DataType.
F32, F16, BF16 = 1, 2, 3
# Serialized grpc.health.v1.HealthCheckResponse messages.
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"


class RawGrpcClient:
    """Creates model "m" and opens one sequence, `handle`, and builds requests for them.

    Its steps have zero Q and K, so each output is the mean of the sequence's V so far.
    """

    def __init__(self, channel, stubs):
        self.pb = stubs.messages
        self.channel = channel
        self.stub = stubs.services.AttentionServiceStub(channel)
        self.stub.CreateModels(self.make_create_request())
        self.handle = self.open_sequence()

    def make_create_request(self, name="m", kv_type=F32, **layer_fields):
        layer = {"q_heads": 1, "kv_heads": 1, "qk_dim": 4} | layer_fields
        return self.pb.CreateModelsRequest(
            models=[{"name": name, "kv_type": kv_type, "layers": [layer]}]
        )

    def open_sequence(self, model_name="m"):
        """Returns the handle of a new sequence."""
        response = self.stub.OpenSequences(self.pb.OpenSequencesRequest(model=model_name))
        return response.sequences[0].handle

    def make_step(self, position, value, handle=None, **overrides):
        """Returns a StepRequest that appends, at `position`, one token whose V is `value`."""

        def make_tensor(fill_value):
            data = np.full(4, fill_value, "<f4").tobytes()
            return {"type": F32, "shape": [1, 1, 4], "data": data}

        entry = {"sequence": handle or self.handle, "position": position, "version": 1}
        fields = {
            "model": "m",
            "layer": 0,
            "entries": [entry],
            "q": make_tensor(0),
            "k": make_tensor(0),
            "v": make_tensor(value),
        }
        return self.pb.StepRequest(**fields | overrides)

    def parse_error_trailer(self, error):
        """Returns the attnd.v1.Error in the trailing metadata of a failed unary call."""
        return self.pb.Error.FromString(dict(error.trailing_metadata())["attnd-error-bin"])

    def assert_sequence_is_empty_and_usable(self):
        """Appends a token at position 0, so a test can call this only once."""
        assert get_first_output(self.stub.Decode(self.make_step(0, 7))) == 7


def get_first_output(response):
    """Returns the first element of a StepResponse's f32 output."""
    return np.frombuffer(response.out.data, "<f4")[0]


def catch_rpc_error(function, *arguments, **options):
    """Calls `function`, which must raise a `grpc.RpcError`, and returns that error."""
    with pytest.raises(grpc.RpcError) as caught:
        function(*arguments, **options)
    return caught.value
