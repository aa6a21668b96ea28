"""The server enforces the limits in docs/reference/limits.md, and uses little memory to do so."""

import contextlib
import os
import re
import resource

import grpc
import numpy as np
import pytest
from conftest import BIN, NO_PROXY, ROOT, Server, run_program
from raw_grpc import BF16, F16, METHOD_PREFIX, RawGrpcClient, catch_rpc_error
from raw_shared_memory import perform_handshake, request_offer
from sample_data import ONES, create_sequence_of_sevens
from usage import MIB, read_usage

import attnd

# The server's RLIMIT_DATA. It counts all private mappings, including the cache and thread stacks.
MAX_DATA_BYTES = 1536 * MIB
LAYER = {"q_heads": 1, "kv_heads": 1, "qk_dim": 1}


def read_documented_limit(row_name):
    """Parses the value in the limits table's row whose first cell is `row_name`."""
    text = (ROOT / "docs" / "reference" / "limits.md").read_text()
    (cell,) = re.findall(rf"^\| {re.escape(row_name)} \| ([^|]+) \|", text, re.MULTILINE)
    if power := re.fullmatch(r"2\^(\d+)", cell):
        return 2 ** int(power[1])
    return int(cell.split()[0].replace(",", "")) * (MIB if cell.endswith("MiB") else 1)


@pytest.fixture
def server(tmp_path):
    """A server with a memory limit, so that allocating for an oversized request fails the test."""
    program = ("prlimit", f"--data={MAX_DATA_BYTES}", BIN / "attnd")
    server = Server(tmp_path, "--cache_size=64MiB", "--threads=1", program=program)
    yield server
    server.stop()


@pytest.fixture
def raw(channel, stubs):
    raw = RawGrpcClient(channel, stubs)
    yield raw
    raw.assert_sequence_is_empty_and_usable()


def create_model(raw, name="new", layer_fields=(), **fields):
    """Returns the model's name."""
    model = {"name": name, "kv_type": BF16, "layers": [LAYER | dict(layer_fields)]} | fields
    raw.stub.CreateModels(raw.pb.CreateModelsRequest(models=[model]))
    return name


def make_zeros(*shape):
    return {"type": F16, "shape": shape, "data": bytes(2 * int(np.prod(shape)))}


def query_empty_sequences(raw, entries, **fields):
    entries = [{"position": 0, "version": 1, "tokens": 1} | entry for entry in entries]
    q = make_zeros(sum(entry["tokens"] for entry in entries), 1, 1)
    raw.stub.Prefill(raw.pb.StepRequest(model="new", layer=0, entries=entries, q=q, **fields))


def query_new_sequence(raw, entry_fields=(), **fields):
    entry = {"sequence": raw.open_sequence(create_model(raw))} | dict(entry_fields)
    query_empty_sequences(raw, [entry], **fields)


def open_sequences(raw, model_name, sequence_count):
    handles = []
    for start in range(0, sequence_count, 4096):
        count = min(4096, sequence_count - start)
        response = raw.stub.OpenSequences(
            raw.pb.OpenSequencesRequest(model=model_name, count=count)
        )
        handles += [sequence.handle for sequence in response.sequences]
    return handles


def query_batch(raw, batch_size):
    handles = open_sequences(raw, create_model(raw), batch_size)
    query_empty_sequences(raw, [{"sequence": handle} for handle in handles])


def run_stateless_call(raw, batch_size=1, q_len=1):
    q, kv = make_zeros(batch_size, q_len, 1, 1), make_zeros(1, 1, 1, 1)
    raw.stub.Attention(raw.pb.AttentionRequest(q=q, k=kv, v=kv))


def create_model_with_sinks(raw, sink_count):
    head_counts = (min(1024, sink_count - start) for start in range(0, sink_count, 1024))
    layers = [LAYER | {"q_heads": count, "sinks": [0] * count} for count in head_counts]
    create_model(raw, layers=layers)


def create_models(raw, model_count):
    for index in range(model_count):
        create_model(raw, f"m{index}")


def append_tree(raw, node_count):
    handle = raw.open_sequence(create_model(raw))
    entry = {"sequence": handle, "position": 0, "version": 1, "tokens": node_count}
    entries = [entry | {"parents": range(-1, node_count - 1)}]
    qkv = make_zeros(node_count, 1, 1)
    raw.stub.Prefill(raw.pb.StepRequest(model="new", layer=0, entries=entries, q=qkv, k=qkv, v=qkv))


def query_with_output_size(raw, output_bytes):
    # Each token's output has 2,048 f16 values.
    handle = raw.open_sequence(create_model(raw, layer_fields={"v_dim": 2048}))
    query_empty_sequences(raw, [{"sequence": handle, "tokens": -(-output_bytes // 4096)}])


def match_prefix(raw, **prefix_fields):
    raw.stub.MatchPrefix(raw.pb.PrefixRequest(model="m", prefix=prefix_fields))


def renew_sequences(raw, sequence_count):
    raw.stub.RenewSequences(raw.pb.SequencesRequest(sequences=[raw.handle] * sequence_count))


def send_repeated_field(raw, field_count):
    field = raw.pb.PrefixRequest(model="m").SerializeToString()
    raw.channel.unary_unary(METHOD_PREFIX + "MatchPrefix")(field * field_count)


# Maps a row of the limits table to a function that brings that quantity to `size`. `raw` has
# already created one model and one sequence.
REACHABLE_LIMITS = {
    "Layers in a model": lambda raw, size: create_model(raw, layer_count=size),
    "Heads": lambda raw, size: create_model(raw, layer_fields={"q_heads": size, "kv_heads": size}),
    "Head size": lambda raw, size: create_model(raw, layer_fields={"qk_dim": size}),
    "A model's ALiBi slopes and sinks, together": create_model_with_sinks,
    "Models": lambda raw, size: create_models(raw, size - 1),
    "A model's name": lambda raw, size: create_model(raw, "x" * size),
    "A fingerprint": lambda raw, size: create_model(raw, fingerprint="x" * size),
    "A salt": lambda raw, size: match_prefix(raw, salt=bytes(size)),
    "A request id": lambda raw, size: query_new_sequence(raw, request_id="x" * size),
    "Sequences in a step": query_batch,
    "Sequences in any other call": renew_sequences,
    "Live sequences": lambda raw, size: open_sequences(raw, "m", size - 1),
    "Nodes in a tree": append_tree,
    "A stateless call's batch": lambda raw, size: run_stateless_call(raw, batch_size=size),
    "Token ids of one sequence": lambda raw, size: match_prefix(raw, ids=[0] * size),
    "Fields in a request": send_repeated_field,
}
# For the additional limits here, the largest valid request is too much work for a test.
ALL_LIMITS = REACHABLE_LIMITS | {
    "A step's output": query_with_output_size,
    "A stateless call's batch × queries × heads": (  # noqa: RUF001
        lambda raw, size: run_stateless_call(raw, q_len=size)
    ),
    "A step's tokens in entries with trees, spans, offsets or positions": (
        lambda raw, size: query_new_sequence(raw, {"tokens": size, "key_offset": 1})
    ),
    "Tokens in a sequence": (
        lambda raw, size: query_new_sequence(raw, {"position": size, "tokens": 0})
    ),
}


@pytest.mark.parametrize("row_name", REACHABLE_LIMITS)
def test_size_at_limit_is_accepted(raw, row_name):
    REACHABLE_LIMITS[row_name](raw, read_documented_limit(row_name))


@pytest.mark.parametrize("row_name", ALL_LIMITS)
def test_size_above_limit_is_rejected_with_limit_in_message(raw, row_name):
    limit = read_documented_limit(row_name)
    error = catch_rpc_error(ALL_LIMITS[row_name], raw, limit + 1)
    assert error.code().name in ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED")
    assert re.search(rf"\b{limit}\b", error.details()), error.details()


@pytest.mark.parametrize("row_name", ["Layers in a model", "Heads", "Head size"])
def test_oversized_model_is_rejected_before_allocation(raw, row_name):
    assert catch_rpc_error(ALL_LIMITS[row_name], raw, 2**62).code().name == "INVALID_ARGUMENT"


def test_oversized_request_is_rejected_before_it_is_fully_received(start_server, stubs):
    server = start_server("--queue_size=16MiB")
    limit = read_documented_limit("A request")
    with grpc.insecure_channel(server.address, [NO_PROXY]) as channel:
        prefill = channel.unary_unary(METHOD_PREFIX + "Prefill")
        assert str(limit) in catch_rpc_error(prefill, bytes(limit + 1)).details()
        assert catch_rpc_error(prefill, bytes(3 * limit)).code().name == "RESOURCE_EXHAUSTED"
        assert read_usage(server.process.pid).peak_resident_bytes < 2.5 * limit
        RawGrpcClient(channel, stubs).assert_sequence_is_empty_and_usable()


def test_total_token_id_count_is_limited(raw):
    limit = read_documented_limit("Token ids of all sequences")
    request = raw.pb.OpenSequencesRequest(model="m", count=4096)
    request.prefix.ids.extend([0] * (limit // 4096 + 1))
    assert f"the limit is {limit}" in catch_rpc_error(raw.stub.OpenSequences, request).details()


def test_total_block_table_size_of_forks_is_limited(start_server, stubs):
    limit = read_documented_limit("Pages in all block tables, counting each fork's")
    server = start_server("--page_tokens=16")
    model = attnd.connect(server.address).create_model("m", [attnd.Layer(1, 1, 1)])
    parent = model.open_sequence()
    model.append(0, parent, *np.ones((2, 16 * (limit // 4096 + 1), 1, 1), np.float16))
    request = stubs.messages.ForkSequencesRequest(sequences=[parent.handle] * 4096)
    with grpc.insecure_channel(server.address, [NO_PROXY]) as channel:
        error = catch_rpc_error(stubs.services.AttentionServiceStub(channel).ForkSequences, request)
    assert f"the limit is {limit}" in error.details()


def test_oversized_file_is_rejected(tmp_path):
    limit = read_documented_limit("A model, token or certificate file")
    path = tmp_path / "model.json"
    path.write_bytes(b" " * (limit + 1))
    flags = ["--backend=cpu", "--cache_size=1MiB", "--listen=127.0.0.1:0", f"--models={path}"]
    result = run_program("attnd", *flags)
    assert re.search(f"{limit}|{limit // MIB} MiB", result.stderr), result.stderr


def test_pin_count_is_limited(server):
    model = attnd.connect(server.address).create_model("p", [attnd.Layer(1, 1, 1)], fingerprint="f")
    limit = read_documented_limit("A model's pinned prefixes")
    kv = np.ones((64, 1, 1), np.float32)

    def cache_and_pin_prefix(token_id):
        model.append(0, model.open_sequence([token_id] * 64), kv, kv)
        assert model.pin_prefix([token_id] * 64) == 64

    for token_id in range(limit):
        cache_and_pin_prefix(token_id)
    with pytest.raises(attnd.Error, match=f"has {limit} pins"):
        cache_and_pin_prefix(limit)


def test_client_beyond_shared_memory_connection_limit_uses_grpc(start_server, stubs):
    limit = read_documented_limit("Shared-memory connections")
    _, max_descriptor_count = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_descriptor_count, max_descriptor_count))
    server = start_server()
    offer = request_offer(server, stubs)
    with contextlib.ExitStack() as connections:
        for _ in range(limit):
            connection, server_nonce, descriptors = perform_handshake(offer, offer.ticket)
            connections.enter_context(connection)
            for descriptor in descriptors:
                os.close(descriptor)
            assert server_nonce == offer.proof
        client = attnd.connect(server.address)
        model, sequence = create_sequence_of_sevens(client)
        assert (client.shares_memory, model.query(0, sequence, ONES)[0, 0, 0]) == (False, 7)
