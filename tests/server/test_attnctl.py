"""attnctl's commands, run against real servers."""

import concurrent.futures
import json
import re

import numpy as np
import pytest
from conftest import assert_program_failed, raises_status

import attnd

# One page of tokens for a layer with one head of size 64.
PAGE = np.ones((64, 1, 64), np.float32)
VERIFY_CASE_COUNT = 24


def get_public_id(sequence):
    """Returns the ID that listings show. It is a prefix of the handle, which is a secret."""
    return sequence.handle[:16]


def test_info_escapes_control_characters_in_model_names(server, client):
    client.create_model("a\x1b[2J", [attnd.Layer(1, 1, 1)])
    output = server.run_attnctl("info").stdout
    assert "1024 of 1024 MiB free" in output
    assert r'"a\x1b[2J": 1 layers in bf16' in output


def test_delete_rejects_missing_models_and_models_with_sequences(server, client):
    models = [client.create_model(name, [attnd.Layer(1, 1, 8)]) for name in "ab"]
    with models[1].open_sequence():
        assert "has 1 sequences" in server.run_attnctl("delete", "b").stderr
    assert 'no model named "c"' in server.run_attnctl("delete", "a", "c").stderr
    assert re.findall('"(.)"', server.run_attnctl("models").stdout) == ["a", "b"]
    assert (server.run_attnctl("delete", "a", "b").stderr, client.info().models) == ("", 0)


def test_sequences_are_listed_and_released_by_ids_that_are_not_handles(server, client):
    model, other_model = (
        client.create_model(name, [attnd.Layer(1, 1, 64)], "f32") for name in ("m", "\x1b")
    )
    sequences = [model.open_sequence(), model.open_sequence(), other_model.open_sequence()]
    for _ in range(32):
        model.append(0, sequences[0], PAGE, PAGE)

    def list_sequences(*model_names):
        """Maps each listed ID to the row's tokens, MiB and model."""
        lines = server.run_attnctl("sequences", *model_names).stdout.splitlines()[1:]
        return {cells[0]: cells[1:3] + cells[5:] for cells in map(str.split, lines)}

    ids = [get_public_id(sequence) for sequence in sequences]
    assert list_sequences("m") == {ids[0]: ["2048", "1.00", '"m"'], ids[1]: ["0", "0.00", '"m"']}
    assert list_sequences()[ids[2]][2] == r'"\x1b"'
    with raises_status("NOT_FOUND"):
        model.adopt(ids[0])
    assert "no model named" in server.run_attnctl("sequences", "n").stderr
    assert 'the id "slip"' in server.run_attnctl("release", ids[0], "slip").stderr
    assert server.run_attnctl("release", ids[0], ids[2]).returncode == 0
    assert (list(list_sequences()), client.info().used_pages) == ([ids[1]], 0)

    # This many sequences take more than one ListSequences response.
    live_sequences = [sequences[1], *(model.open_sequence() for _ in range(4200))]
    assert list_sequences().keys() == set(map(get_public_id, live_sequences))


def test_every_listing_has_json_format(server, client):
    def read_json(*arguments):
        result = server.run_attnctl("--json", *arguments)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    assert read_json("models") == read_json("sequences") == []
    name = 'a "quoted"\x1b é'
    model = client.create_model(name, [attnd.Layer(1, 1, 64)], "f32")
    sequence = model.open_sequence()
    model.append(0, sequence, PAGE, PAGE)
    free_tokens = (1 << 30) // 512 - 64
    expected = {"name": name, "layers": 1, "kv_type": "f32", "sequences": 1}
    expected |= {"free_tokens": free_tokens, "free_context_tokens": free_tokens}
    assert read_json("models") == read_json("info")["models"] == [expected]
    assert read_json("info")["cache_bytes"] == 1 << 30
    (row,) = read_json("sequences")
    assert row.pop("idle_ms") >= 0
    expected = {"id": get_public_id(sequence), "tokens": 64, "bytes": 64 * 512}
    assert row == expected | {"kind": "sequence", "model": name}
    assert read_json("health") == {"status": "SERVING"}
    top = read_json("top", "--count=1", "--interval=10ms")
    assert (top["sequences"], top["phases"]["decode"]["steps_per_s"]) == (1, 0)
    assert [case["passed"] for case in read_json("verify")] == [True] * VERIFY_CASE_COUNT


def test_top_shows_only_last_interval(server, client):
    model = client.create_model("m", [attnd.Layer(1, 1, 64, window=64)], "f32")
    sequence = model.open_sequence()
    model.prefill(0, sequence, PAGE, PAGE, PAGE)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        top = pool.submit(server.run_attnctl, "top", "--count=1", "--interval=500ms")
        while not top.done():
            model.decode(0, sequence, PAGE[:2], PAGE[:2], PAGE[:2])
            with raises_status("RESOURCE_EXHAUSTED"):
                sequence.reserve(2**30)
    lines = top.result().stdout.splitlines()
    rows = {cells[0]: cells[1:] for cells in map(str.split, lines) if cells}
    steps_per_second, tokens_per_second, *latencies = map(float, rows["decode"])
    assert abs(tokens_per_second / steps_per_second - 2) < 0.2
    for p50, p99 in zip(latencies[::2], latencies[1::2], strict=True):
        assert 0 <= p50 <= p99
        assert p99 > 0
    assert rows["prefill"] == ["0.0", "0", *"------"]
    assert (rows["errors"][0], rows["refusals"][0]) == ("RESOURCE_EXHAUSTED", "CAN_NEVER_FIT")
    assert "1 sequences" in " ".join(rows["cache"])


@pytest.mark.parametrize(
    "flag",
    [
        "--shared_memory=off",
        "--backend=auto",
        "--backend=reference",
        "--kernels=portable",
        "--page_tokens=16",
    ],
)
def test_verify_passes_and_deletes_its_models(start_server, flag):
    server = start_server(flag)
    result = server.run_attnctl("verify")
    assert (result.returncode, result.stdout.count(" ok\n")) == (0, VERIFY_CASE_COUNT), result
    assert server.get_metrics()["attnd_models"] == 0


def test_bench_reports_workload_and_deletes_its_models(server):
    def run_bench(workload):
        return server.run_attnctl("--duration=10ms", "bench", workload)

    workload = "decode-short,type=F16,cached=100"
    *figures, name = run_bench(workload).stdout.splitlines()[1].split()
    assert name == workload
    assert float(figures[0]) >= float(figures[1]) > 0
    assert_program_failed(run_bench("decode-short,dim=x"), '"dim=x"')
    assert_program_failed(run_bench("decode-long,sequences=8"), "cache is full")
    assert server.get_metrics()["attnd_models"] == 0


@pytest.mark.parametrize(
    ("settings", "phase"),
    [
        ("call=append,new=3", "prefill"),
        ("call=stateless,new=3,sequences=2,mask=bool", "stateless"),
        ("sequences=3,new=5,ragged=1,tree=1,sinks_per_step=1", "prefill"),
    ],
)
def test_bench_makes_each_kind_of_call(server, settings, phase):
    workload = f"decode-short,cached=0,{settings}"
    (row,) = json.loads(server.run_attnctl("--json", "--duration=1ms", "bench", workload).stdout)
    assert (row["kernel_gflop_per_s"] == 0) == ("append" in settings)
    labels = f'{{attention="full",backend="cpu",phase="{phase}"}}'
    assert server.get_metrics()[f"attnd_request_seconds_count{labels}"] >= 3
    assert server.get_metrics()["attnd_models"] == 0


def test_concurrent_bench_report_matches_server_metrics(server):
    workloads = ["decode-short,cached=10,clients=3,rate=300", "decode-short,cached=0,new=40"]
    result = server.run_attnctl("--json", "--duration=500ms", "bench", *workloads)
    assert "preparing client" in result.stderr
    rows = json.loads(result.stdout)
    assert [row["workload"] for row in rows] == workloads
    for row, tokens_per_step in zip(rows, (1, 40), strict=True):
        assert 0 < row["p50_ms"] <= row["p99_ms"] <= row["histogram"][-1]["up_to_ms"]
        assert row["tokens_per_s"] == pytest.approx(row["steps_per_s"] * tokens_per_step)
    decode_count = sum(bucket["steps"] for bucket in rows[0]["histogram"])
    labels = '{attention="full",backend="cpu",phase="decode"}'
    assert decode_count == server.get_metrics()[f"attnd_request_seconds_count{labels}"]
    # The text format draws the histogram's bars with "#".
    assert "#" in server.run_attnctl("--duration=100ms", "bench", *workloads).stdout
    assert server.get_metrics()["attnd_models"] == 0
