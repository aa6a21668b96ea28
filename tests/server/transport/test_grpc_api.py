"""The gRPC API through generated stubs alone, including invalid and corrupted requests."""

import contextlib
import random

import grpc
import numpy as np
import pytest
from raw_grpc import (
    F16,
    F32,
    METHOD_PREFIX,
    STATUS_NAMES,
    RawGrpcClient,
    catch_rpc_error,
    get_first_output,
)


def assert_rpc_fails(rpc, request, status, message):
    error = catch_rpc_error(rpc, request)
    assert error.code().name == status, error.details()
    assert message in error.details()


@pytest.fixture
def raw(channel, stubs):
    return RawGrpcClient(channel, stubs)


def test_every_rpc_in_proto_is_implemented(raw):
    for method in raw.pb.DESCRIPTOR.services_by_name["AttentionService"].methods:
        call = raw.channel.stream_stream(METHOD_PREFIX + method.name)(iter([b""]))
        with contextlib.suppress(grpc.RpcError):
            list(call)
        assert call.code().name in ("OK", "NOT_FOUND", "INVALID_ARGUMENT"), method.name


def test_unary_rpcs_manage_sequence_lifecycle(raw):
    pb, stub = raw.pb, raw.stub
    stub.Prefill(raw.make_step(0, 2))
    (fork,) = stub.ForkSequences(pb.ForkSequencesRequest(sequences=[raw.handle])).sequences
    entry = {"sequence": raw.handle, "version": 1, "length": 0}
    (truncated,) = stub.TruncateSequences(pb.TruncateSequencesRequest(entries=[entry])).sequences
    assert (truncated.version, truncated.lengths) == (2, [0])
    stub.ReserveTokens(pb.ReserveTokensRequest(entries=[{"sequence": raw.handle, "tokens": 1}]))
    assert stub.GetInfo(pb.GetInfoRequest()).used_pages == 2
    reply = stub.Decode(raw.make_step(1, 4, fork.handle, return_lse=True))
    assert (get_first_output(reply), reply.lse.shape) == (3, [1, 1])
    assert reply.kernel_ns > 0
    handles = pb.SequencesRequest(sequences=[raw.handle, fork.handle])
    stub.RenewSequences(handles)
    assert [list(info.lengths) for info in stub.GetSequences(handles).sequences] == [[0], [2]]
    stub.ReleaseSequences(handles)
    stub.DeleteModels(pb.DeleteModelsRequest(names=["m"]))
    assert not stub.GetModels(pb.GetModelsRequest()).models


def test_invalid_models_are_rejected(raw):
    for message, fields in [
        ("kv_type is 99", {"kv_type": 99}),
        ("kv_type is 0", {"kv_type": 0}),
        ("kv_heads is 0", {"kv_heads": 0}),
        ("q_heads is -1", {"q_heads": -1}),
        ("qk_dim is 2147483648", {"qk_dim": 2**31}),
        ("v_dim is 0", {"v_dim": 0}),
        ("window is 0", {"window": 0}),
        ("chunk is 0", {"chunk": 0}),
        ("softcap is 0", {"softcap": 0}),
        ("sinks has 2 values", {"sinks": [1, 2]}),
        ("alibi_slopes[0] is inf", {"alibi_slopes": [float("inf")]}),
        ("scale is nan", {"scale": float("nan")}),
        ("name's length is 0", {"name": ""}),
    ]:
        request = raw.make_create_request(**{"name": "x"} | fields)
        assert_rpc_fails(raw.stub.CreateModels, request, "INVALID_ARGUMENT", message)
    raw.assert_sequence_is_empty_and_usable()


def test_invalid_steps_are_rejected(raw):
    def make_tensor(shape, byte_count=0, data_type=F32):
        return {"type": data_type, "shape": shape, "data": bytes(byte_count)}

    entry = {"sequence": raw.handle, "position": 0, "version": 1}
    for message, fields in [
        ("q.type is 99", {"q": make_tensor([1, 1, 4], 16, data_type=99)}),
        ("q.shape[1] is 2147483648", {"q": make_tensor([2**31, 2**31, 4])}),
        ("k.shape[0] is -1", {"k": make_tensor([-1, -1, 4], 16)}),
        ("v.data has 15 bytes; expected 16", {"v": make_tensor([1, 1, 4], 15)}),
        ("q.shape has 1 dimensions", {"q": make_tensor([4], 16)}),
        ("out_type is 8", {"out_type": 8}),
        ("out_type is bool", {"out_type": raw.pb.DATA_TYPE_BOOL}),
        ("k.type is int8", {"k": make_tensor([1, 1, 4], 4, raw.pb.DATA_TYPE_INT8)}),
        ("layer is missing", {"layer": None}),
        ("layer is 1", {"layer": 1}),
        ("q is missing", {"q": None, "return_lse": True}),
        ("entries[0].position is missing", {"entries": [entry | {"position": None}]}),
        ("entries[0].version is missing", {"entries": [entry | {"version": None}]}),
        ("entries[0].tokens is 9223372036854775807", {"entries": [entry | {"tokens": 2**63 - 1}]}),
        ("entries[0].total_tokens is 0", {"entries": [entry | {"total_tokens": 0}]}),
        ("request_id's length is 65", {"request_id": "x" * 65}),
    ]:
        request = raw.make_step(0, 1, **fields)
        assert_rpc_fails(raw.stub.Prefill, request, "INVALID_ARGUMENT", message)
    request = raw.make_step(0, 1, entries=[entry | {"total_tokens": 2**31}])
    assert_rpc_fails(raw.stub.Prefill, request, "RESOURCE_EXHAUSTED", "can never fit")
    request = raw.make_step(0, 1, model="\x1b[2J\n")
    assert_rpc_fails(raw.stub.Prefill, request, "NOT_FOUND", r'"\x1b[2J\n"')
    raw.assert_sequence_is_empty_and_usable()


def test_small_requests_that_need_much_memory_are_rejected(raw):
    raw.stub.CreateModels(raw.make_create_request("wide", q_heads=1024, qk_dim=1, v_dim=2048))
    entry = {"sequence": raw.open_sequence("wide"), "position": 0, "version": 1, "tokens": 1000}
    q = {"type": F16, "shape": [1000, 1024, 1], "data": bytes(2048000)}
    request = raw.pb.StepRequest(model="wide", layer=0, entries=[entry], q=q)
    assert_rpc_fails(raw.stub.Prefill, request, "INVALID_ARGUMENT", "the output would have")
    empty_entries = b"\x1a\x00" * 5_000_000  # A serialized StepRequest.
    prefill = raw.channel.unary_unary(METHOD_PREFIX + "Prefill")
    assert_rpc_fails(prefill, empty_entries, "INVALID_ARGUMENT", "more than")
    request = raw.pb.OpenSequencesRequest(model="m", count=2**40)
    assert_rpc_fails(raw.stub.OpenSequences, request, "INVALID_ARGUMENT", "count")
    raw.assert_sequence_is_empty_and_usable()


def test_unknown_field_is_rejected_as_unimplemented(raw):
    field_63 = b"\xf8\x03\x01"
    create_request, step_request = raw.make_create_request("new"), raw.make_step(0, 1)
    create_request.models[0].layers[0].MergeFromString(field_63)
    step_request.entries[0].MergeFromString(field_63)
    for rpc, request, message in [
        (raw.stub.CreateModels, create_request, "attnd.v1.Layer has field number 63"),
        (raw.stub.Decode, step_request, "attnd.v1.StepEntry has field number 63"),
    ]:
        assert_rpc_fails(rpc, request, "UNIMPLEMENTED", message)
    raw.assert_sequence_is_empty_and_usable()


def test_unary_error_lists_faults_in_trailing_metadata(raw):
    raw.stub.Decode(raw.make_step(0, 1))
    error = catch_rpc_error(raw.stub.Decode, raw.make_step(5, 1))
    expected_fault = raw.pb.Fault(reason="REASON_WRONG_POSITION", position=1, version=1)
    assert list(raw.parse_error_trailer(error).faults) == [expected_fault]
    unknown_handles = raw.pb.SequencesRequest(sequences=["\n" * 500] * 4000)
    assert_rpc_fails(raw.stub.GetSequences, unknown_handles, "NOT_FOUND", "3997 more")


def test_stream_replies_in_order_and_continues_after_errors(raw):
    other_handle = raw.open_sequence()
    requests_and_statuses = [
        ({"prefill": raw.make_step(0, 2), "replies_read": 0}, "OK"),
        ({"decode": raw.make_step(1, np.nan), "replies_read": 0}, "INVALID_ARGUMENT"),
        # This step was sent before the client read the failure of its sequence's previous step.
        ({"decode": raw.make_step(1, 100), "replies_read": 1}, "ABORTED"),
        ({"decode": raw.make_step(0, 9, other_handle), "replies_read": 1}, "OK"),
        ({}, "INVALID_ARGUMENT"),
        ({"decode": raw.make_step(1, 100), "timeout_us": 0}, "DEADLINE_EXCEEDED"),
        ({"decode": raw.make_step(1, 4), "replies_read": 6}, "OK"),
        ({"get": {"sequences": [raw.handle]}}, "OK"),
    ]
    requests, expected_statuses = zip(*requests_and_statuses, strict=True)
    replies = list(raw.stub.Stream(raw.pb.StreamRequest(**fields) for fields in requests))
    assert tuple(STATUS_NAMES[reply.error.code] for reply in replies) == expected_statuses
    assert get_first_output(replies[6].step) == 3
    assert replies[7].sequences.sequences[0].lengths == [2]


def test_stream_aborts_block_pool_steps_sent_before_failure_was_read(raw):
    layout = {"model": "m", "groups": [{"block_tokens": 64}]}
    request = raw.pb.ReserveBlockPoolRequest(layout=layout, block_count=2)
    handle = raw.stub.ReserveBlockPool(request).handle

    def make_request(value, plan_id, read_count, context_length=None):
        pool = {"handle": handle, "plan_id": plan_id}
        if context_length is not None:
            pool["plan"] = raw.pb.BlockPlan(
                context_lengths=[context_length], query_counts=[1], block_ids=[1]
            )
        step = raw.make_step(0, value, entries=[], pool=pool)
        return raw.pb.StreamRequest(decode=step, replies_read=read_count)

    requests_and_statuses = [
        (make_request(2, plan_id=1, read_count=0, context_length=1), "OK"),
        (make_request(100, plan_id=2, read_count=1), "FAILED_PRECONDITION"),
        (make_request(100, plan_id=1, read_count=1), "ABORTED"),
        (make_request(4, plan_id=2, read_count=3, context_length=2), "OK"),
        (make_request(6, plan_id=2, read_count=3), "OK"),
    ]
    requests, expected_statuses = zip(*requests_and_statuses, strict=True)
    replies = list(raw.stub.Stream(iter(requests)))
    assert tuple(STATUS_NAMES[reply.error.code] for reply in replies) == expected_statuses
    assert list(replies[1].error.faults) == [raw.pb.Fault(reason="REASON_UNKNOWN_PLAN")]
    assert [get_first_output(reply.step) for reply in replies[3:]] == [3, 4]


def test_every_corrupted_stream_request_gets_reply(raw):
    rng = random.Random(1)
    handle = raw.open_sequence()
    requests = [
        {"decode": raw.make_step(0, 1, handle, request_id="again")},
        {"fork": {"sequences": [handle], "request_id": "0123456789abcdef"}},
        {"truncate": {"entries": [{"sequence": handle, "version": 1, "length": 1, "layer": 0}]}},
        {"reserve": {"entries": [{"sequence": handle, "tokens": 1000}]}},
        {"open": {"model": "m", "count": 1}},
    ]
    valid_messages = [raw.pb.StreamRequest(**fields).SerializeToString() for fields in requests]

    def make_corrupted_message():
        """Replaces, inserts or deletes a few bytes of a valid message."""
        message = bytearray(rng.choice(valid_messages))
        for _ in range(rng.randint(1, 3)):
            offset = rng.randrange(len(message))
            message[offset : offset + rng.choice([1, 1, 1, 0, 2])] = rng.randbytes(1)
        return bytes(message)

    rpc = raw.channel.stream_stream(
        METHOD_PREFIX + "Stream", response_deserializer=raw.pb.StreamResponse.FromString
    )
    replies = list(rpc(make_corrupted_message() for _ in range(5000)))
    assert len(replies) == 5000
    assert len({reply.error.code for reply in replies}) >= 5
    raw.assert_sequence_is_empty_and_usable()
