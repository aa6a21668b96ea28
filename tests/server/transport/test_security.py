"""TLS, authentication tokens, isolation between tenants, and quotas."""

import grpc
import numpy as np
import pytest
from certificates import create_certificate
from conftest import (
    DEFAULT_FLAGS,
    NO_PROXY,
    ROOT,
    assert_program_failed,
    raises_status,
    run_checked,
    run_program,
    wait_until,
)
from raw_grpc import SERVING, catch_rpc_error

import attnd

# Authentication tokens. They contain "secret", so that tests can search any output for a leak.
ADA, BOB, EVE = (f"{name}-secret-0123456789" for name in ("ada", "bob", "eve"))
LAYER = attnd.Layer(1, 1, 64)
# One page of tokens for LAYER. Its K and V take 32 KiB in f32.
PAGE = np.ones((64, 1, 64), np.float32)


@pytest.fixture(scope="module")
def pem_directory(tmp_path_factory):
    """A directory of self-signed certificates for 127.0.0.1, as NAME.crt and NAME.key."""
    directory = tmp_path_factory.mktemp("pem")
    for name in ("server", "client", "untrusted"):
        create_certificate(directory, name)
    return directory


def get_tls_flags(pem_directory):
    return [f"--tls_cert={pem_directory}/server.crt", f"--tls_key={pem_directory}/server.key"]


@pytest.fixture
def token_file(tmp_path):
    path = tmp_path / "tokens"
    path.write_text(f"ada {ADA} 96KiB\nbob {BOB}\n")
    return path


def replace_token_file(server, token_file, content, expected_log="loaded the tokens"):
    """Replaces the file atomically, and waits until the server logs `expected_log` once more."""
    initial_count = server.read_log().count(expected_log)
    token_file.with_suffix(".new").write_text(content)
    token_file.with_suffix(".new").rename(token_file)
    wait_until(lambda: server.read_log().count(expected_log) > initial_count)


@pytest.fixture(params=["tcp", "tls", "unix"])
def secured_server(request, start_server, token_file, pem_directory, tmp_path):
    """Starts a server that requires tokens, on each transport.

    The fixture is a pair: a function that connects a client with a token, and a grpcio channel.
    """
    flags_by_transport = {
        "tcp": [],
        "tls": get_tls_flags(pem_directory),
        "unix": [f"--listen=unix:{tmp_path}/s"],
    }
    server = start_server(f"--tokens={token_file}", *flags_by_transport[request.param])
    ca = pem_directory / "server.crt" if request.param == "tls" else None
    if ca:
        credentials = grpc.ssl_channel_credentials(ca.read_bytes())
        channel = grpc.secure_channel(server.address, credentials, [NO_PROXY])
    else:
        channel = grpc.insecure_channel(server.address, [NO_PROXY])
    with channel:
        yield lambda token: attnd.connect(server.address, token=token, tls=ca), channel
    assert "secret" not in server.read_log() + str(server.get_metrics())


def test_every_rpc_except_health_rejects_missing_or_wrong_token(secured_server, stubs):
    _, channel = secured_server
    (service,) = stubs.messages.DESCRIPTOR.services_by_name.values()
    assert len(service.methods) >= 15
    for header in [None, f"Bearer {EVE}", f"Bearer {ADA[:-1]}", ADA, "Bearer "]:
        metadata = [] if header is None else [("authorization", header)]
        for method in service.methods:
            rpc = channel.stream_stream(f"/{service.full_name}/{method.name}")
            error = catch_rpc_error(list, rpc(iter([b""]), metadata=metadata, timeout=30))
            assert error.code() == grpc.StatusCode.UNAUTHENTICATED, (method.name, header)
            assert "secret" not in error.details()
    assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=30) == SERVING


def test_handle_of_another_tenant_is_unknown_to_every_rpc(secured_server, stubs):
    connect, channel = secured_server
    pb, stub = stubs.messages, stubs.services.AttentionServiceStub(channel)
    ada, bob = connect(ADA), connect(BOB)
    model = ada.create_model("m", [LAYER], "f32")
    sequence = model.open_sequence()
    model.append(0, sequence, PAGE, PAGE)
    with raises_status("NOT_FOUND"):
        bob.get_model("m")
    bob.delete_model("m")
    bob.create_model("m", [LAYER], "f16")

    handles = {"sequences": [sequence.handle]}
    entry = {"sequence": sequence.handle, "version": 1}
    q = {"type": pb.DATA_TYPE_F32, "shape": [1, 1, 64], "data": bytes(256)}
    step = {"model": "m", "layer": 0, "entries": [entry | {"position": 64}], "q": q}
    as_bob = {"metadata": [("authorization", f"bearer {BOB}")]}
    for rpc, field, request in [
        (stub.Prefill, "prefill", step),
        (stub.Decode, "decode", step),
        (stub.ForkSequences, "fork", handles),
        (stub.GetSequences, "get", handles),
        (stub.TruncateSequences, "truncate", {"entries": [entry | {"length": 0}]}),
        (stub.ExtendTokens, "extend", {"entries": [entry | {"ids": [1]}]}),
        (stub.ReserveTokens, "reserve", {"entries": [{"sequence": sequence.handle, "tokens": 1}]}),
    ]:
        stream_request = pb.StreamRequest(**{field: request})
        error = catch_rpc_error(rpc, getattr(stream_request, field), **as_bob)
        assert error.code() == grpc.StatusCode.NOT_FOUND, field
        (reply,) = stub.Stream(iter([stream_request]), **as_bob)
        assert reply.error.faults[0].reason == pb.REASON_UNKNOWN_HANDLE, field
    assert not stub.ListSequences(pb.ListSequencesRequest(), **as_bob).sequences
    with pytest.raises(grpc.RpcError, match="no sequence with the id"):
        stub.RemoveSequences(pb.RemoveSequencesRequest(ids=[sequence.handle[:16]]), **as_bob)
    stub.ReleaseSequences(pb.SequencesRequest(**handles), **as_bob)
    list(stub.Stream(iter([pb.StreamRequest(release=handles)]), **as_bob))
    assert (model.query(0, sequence, PAGE[:1]) == 1).all()

    (model_info,) = stub.GetModels(pb.GetModelsRequest(), **as_bob).models
    assert model_info.model.kv_type == pb.DATA_TYPE_F16
    # Request IDs are scoped to a tenant too.
    request = pb.OpenSequencesRequest(model="m", request_id="0123456789abcdef")
    as_ada = {"metadata": [("authorization", f"Bearer {ADA}")]}
    assert stub.OpenSequences(request, **as_ada) != stub.OpenSequences(request, **as_bob)


def test_quota_limits_only_its_tenant_and_counts_shared_pages_once(start_server, token_file):
    server = start_server(f"--tokens={token_file}")
    ada, bob = (attnd.connect(server.address, token=token) for token in (ADA, BOB))
    model, other_model = (ada.create_model(name, [LAYER], "f32") for name in "mn")
    sequence, other_sequence = model.open_sequence(), other_model.open_sequence()
    sequence.reserve(64)
    model.append(0, sequence, PAGE, PAGE)
    forks = [sequence.fork() for _ in range(5)]
    assert other_model.free_tokens() == 128
    other_sequence.reserve(128)
    for call in (
        lambda: model.append(0, sequence, PAGE, PAGE),
        lambda: ada.attention(*[PAGE[None]] * 3),
    ):
        with raises_status("RESOURCE_EXHAUSTED", "quota of 98304 bytes") as caught:
            call()
        assert caught.value.faults[0].reason == "QUOTA"
    assert server.get_metrics()['attnd_refusals_total{reason="QUOTA"}'] == 2
    bob.create_model("m", [LAYER], "f32").open_sequence().reserve(6400)
    other_sequence.release()
    model.append(0, forks[0], PAGE, PAGE)
    replace_token_file(server, token_file, f"ada {ADA} 1MiB\n")
    sequence.reserve(640)


def test_token_file_is_reloaded_without_restart(start_server, token_file):
    preset = ROOT / "deploy" / "models" / "llama-3-8b.json"
    server = start_server(f"--tokens={token_file}", f"--models={preset}")
    ada = attnd.connect(server.address, token=ADA + "\n")
    model = ada.create_model("m", [LAYER], "f32")
    sequence = model.open_sequence()
    model.append(0, sequence, PAGE, PAGE)

    invalid_content = f"{BOB} ada\n"
    replace_token_file(server, token_file, invalid_content, "keeping the earlier tokens")
    model.query(0, sequence, PAGE)
    # Tenant "ada" now has the token that was Bob's.
    rotated_content = f"\ufeff# Rotated.\r\nada\t{BOB}  # Was Bob's.\r\n\r\n eve {EVE} \r\n"
    replace_token_file(server, token_file, rotated_content)
    for _ in range(2):  # The first call uses the open stream, and the second opens a new one.
        with raises_status("UNAUTHENTICATED"):
            model.query(0, sequence, PAGE)
    ada_with_new_token = attnd.connect(server.address, token=BOB)
    assert ada_with_new_token.get_model("m").adopt(sequence.handle).length() == 64
    assert len(attnd.connect(server.address, token=EVE).get_model(preset.stem).layers) == 32
    assert "secret" not in server.read_log()


def test_mutual_tls_requires_certificate_from_client_ca(
    start_server, pem_directory, token_file, tmp_path
):
    flags = [f"--tls_client_ca={pem_directory}/client.crt", f"--tokens={token_file}"]
    server = start_server(*get_tls_flags(pem_directory), *flags)
    ca = pem_directory / "server.crt"
    valid_tls = attnd.Tls(ca, pem_directory / "client.crt", pem_directory / "client.key")
    assert attnd.connect(server.address, token=ADA, tls=valid_tls).info().backend == "cpu"
    for tls in [
        None,
        True,
        ca,
        valid_tls._replace(ca=pem_directory / "untrusted.crt"),
        attnd.Tls(ca, pem_directory / "untrusted.crt", pem_directory / "untrusted.key"),
    ]:
        with raises_status("UNAVAILABLE"):
            attnd.connect(server.address, token=ADA, tls=tls)
    (tmp_path / "token").write_text(f"\ufeff{ADA}\r\n")
    arguments = [*(f"--tls_{name}={path}" for name, path in valid_tls._asdict().items()), "info"]
    assert server.run_attnctl(*arguments, f"--token_file={tmp_path}/token").returncode == 0
    assert "needs a token" in server.run_attnctl(*arguments).stderr


def test_client_rejects_unsafe_or_invalid_credentials_before_connecting(reused_server):
    port = reused_server.address.split(":")[1]
    with raises_status("INVALID_ARGUMENT", "unencrypted; expected TLS"):
        attnd.connect(f"0.0.0.0:{port}", token=ADA)
    with raises_status("INVALID_ARGUMENT", "printable"):
        attnd.connect(reused_server.address, token=f"{ADA}\nx: y")
    with raises_status("INVALID_ARGUMENT", "missing.crt"):
        attnd.connect(reused_server.address, tls="missing.crt")


def test_one_tenant_cannot_take_all_shared_memory(start_server, token_file):
    server = start_server(f"--tokens={token_file}", "--shared_memory_total=8MiB")

    def connect_and_use_region(token, mebibytes):
        """Returns a client that has used the last token of a tensor of `mebibytes`."""
        client = attnd.connect(server.address, token=token)
        qkv = client.empty((1, mebibytes << 12, 1, 64), np.float32)[:, -1:]
        qkv[...] = 1
        assert (client.attention(qkv, qkv, qkv) == 1).all()
        return client

    def count_grpc_fallbacks():
        return server.get_metrics()['attnd_errors_total{code="OUT_OF_RANGE"}']

    # Each client is charged 1 MiB more than its tensor, for its staging memory.
    clients = [connect_and_use_region(BOB, 5)]
    assert count_grpc_fallbacks() == 0
    clients.append(connect_and_use_region(BOB, 1))
    assert count_grpc_fallbacks() == 1
    clients.append(attnd.connect(server.address, token=ADA))
    assert (clients[-1].attention(*[PAGE[None]] * 3) == 1).all()
    assert (clients[-1].shares_memory, count_grpc_fallbacks()) == (True, 1)


def test_certificate_that_grpc_cannot_load_fails_startup(tmp_path):
    # OpenSSL parses a 512-bit key, but its TLS layer rejects it.
    command = "openssl req -x509 -newkey rsa:512 -nodes -subj /CN=a -keyout key -out crt"
    run_checked(*command.split(), cwd=tmp_path)
    result = run_program("attnd", *DEFAULT_FLAGS, "--tls_cert=crt", "--tls_key=key", cwd=tmp_path)
    assert_program_failed(result, "cannot use tls_cert")


@pytest.mark.parametrize(
    ("flag_template", "token_file_content", "message"),
    [
        ("--listen=0.0.0.0:0 --tokens={tokens}", None, "--tls_cert"),
        (
            "--listen=0.0.0.0:0 --tls_cert={pem}/server.crt --tls_key={pem}/server.key",
            None,
            "--tokens",
        ),
        ("--tls_cert={pem}/server.crt", None, "certificate but no key"),
        (
            "--tls_cert={pem}/server.crt --tls_key={pem}/client.key",
            None,
            "does not match the certificate",
        ),
        (
            "--tls_cert={pem}/server.key --tls_key={pem}/server.key",
            None,
            "found no unencrypted PEM",
        ),
        ("--tls_client_ca={pem}/client.crt", None, "expected tls_cert"),
        ("--tokens={pem}/missing", None, "No such file"),
        ("--tokens={tokens}", "# Nobody.\n", "has no token"),
        ("--tokens={tokens}", f"\n{ADA}\n", "line 2: expected TENANT TOKEN"),
        ("--tokens={tokens}", "ada secret\n", "length is 6"),
        ("--tokens={tokens}", f"a/b {ADA}\n", "expected a tenant"),
        ("--tokens={tokens}", f"ada {ADA} {BOB}\n", "expected a quota"),
        ("--tokens={tokens}", f"ada {ADA}\nbob {ADA}\n", "same token"),
        ("--tokens={tokens}", f"ada {ADA} 1GiB\nada {BOB}\n", "a different quota"),
    ],
    ids=range(14),
)
def test_invalid_security_configuration_fails_startup_with_cause(
    pem_directory, token_file, flag_template, token_file_content, message
):
    if token_file_content is not None:
        token_file.write_text(token_file_content)
    flags = ["--backend=cpu", "--listen=127.0.0.1:0", "--metrics_listen=", "--cache_size=1MiB"]
    flags += [flag.format(pem=pem_directory, tokens=token_file) for flag in flag_template.split()]
    result = run_program("attnd", *flags, timeout=30)
    assert_program_failed(result, message)
    assert "secret" not in result.stderr
