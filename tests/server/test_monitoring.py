"""The server's metrics, and the shipped Prometheus configuration, alert rules and dashboards."""

import json
import math
import re
import shutil
import subprocess
import urllib.parse

import numpy as np
import pytest
import yaml
from conftest import HTTP_OPENER, ROOT, run_checked, wait_until

import attnd

CONFIG_DIRECTORY = ROOT / "deploy" / "prometheus"
DASHBOARDS = sorted((ROOT / "deploy" / "grafana" / "dashboards").glob("*.json"))

requires_prometheus = pytest.mark.skipif(
    shutil.which("prometheus") is None,
    reason="Prometheus is not installed; `./run test` installs it",
)


def test_metrics_count_steps_tokens_work_and_errors(server, client):
    layers = [attnd.Layer(2, 1, 16), attnd.Layer(2, 1, 16, window=4)]
    model = client.create_model("m", layers, "f32")
    sequence = model.open_sequence()
    q, kv = np.zeros((10, 2, 16), np.float32), np.zeros((10, 1, 16), np.float32)
    for layer_index in (0, 1):
        model.prefill(layer_index, sequence, q, kv, kv)
    model.decode(1, sequence, q[:1], kv[:1], kv[:1])
    with pytest.raises(attnd.Error):
        sequence.fork()  # The two layers have different lengths.

    metrics = server.get_metrics()
    for attention, phase, step_count, token_count in [
        ("full", "prefill", 1, 10),
        ("window", "prefill", 1, 10),
        ("window", "decode", 1, 1),
        ("full", "decode", 0, 0),
    ]:
        labels = f'{{attention="{attention}",backend="cpu",phase="{phase}"}}'
        assert metrics[f"attnd_tokens_total{labels}"] == token_count
        for stage in ("queue", "kernel", "request"):
            assert metrics[f"attnd_{stage}_seconds_count{labels}"] == step_count
        kernel_seconds = metrics[f"attnd_kernel_seconds_sum{labels}"]
        assert metrics[f"attnd_request_seconds_sum{labels}"] >= kernel_seconds
    # Each of the three steps reads 128 bytes per key, and does 128 FLOPs per query-key pair.
    assert metrics['attnd_read_bytes_total{backend="cpu"}'] == (10 + 10 + 4) * 128
    assert metrics['attnd_flops_total{backend="cpu"}'] == (55 + 34 + 4) * 128
    assert metrics['attnd_batch_size_count{backend="cpu"}'] == 3
    assert metrics['attnd_errors_total{code="FAILED_PRECONDITION"}'] == 1
    assert (metrics["attnd_pages_used"], metrics["attnd_sequences"]) == (2, 1)
    assert metrics["attnd_pages_free"] == (1 << 30) / (64 * 128) - 2
    assert not any(sequence.handle in series for series in server.get_metrics(by_model=True))


@requires_prometheus
@pytest.mark.parametrize(
    "arguments",
    [
        ["check", "config", CONFIG_DIRECTORY / "prometheus.yml"],
        ["test", "rules", ROOT / "tests" / "deploy" / "rules_test.yml"],
    ],
    ids=["config", "rules"],
)
def test_promtool_accepts_shipped_files(arguments):
    run_checked("promtool", *arguments)


@pytest.fixture
def query_prometheus(server, tmp_path):
    """A function that evaluates PromQL in a real Prometheus, which scrapes `server`."""
    directory = shutil.copytree(CONFIG_DIRECTORY, tmp_path / "prometheus")
    metrics_address = urllib.parse.urlsplit(server.metrics_url).netloc
    (directory / "targets.yml").write_text(json.dumps([{"targets": [metrics_address]}]))
    # A rate needs two scrapes, so the shipped 5 s intervals would make the test slow.
    config = yaml.safe_load((directory / "prometheus.yml").read_text())
    config["global"] |= {"scrape_interval": "1s", "evaluation_interval": "1s"}
    (directory / "prometheus.yml").write_text(json.dumps(config))
    command = [
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:0",
        "--scrape.discovery-reload-interval=100ms",
    ]
    log_path = tmp_path / "prometheus.log"
    with log_path.open("w") as log:
        process = subprocess.Popen(command, cwd=directory, stderr=log)

    def find_address():
        """Returns the match for Prometheus's address once it is ready, and None before."""
        log_text = log_path.read_text()
        assert process.poll() is None, log_text
        if "ready to receive web requests" not in log_text:
            return None
        return re.search(r'msg="Listening on" .*?address=(\S+)', log_text)

    def query(expression):
        """Returns the values of the resulting series, except NaNs."""
        with HTTP_OPENER.open(url + urllib.parse.urlencode({"query": expression})) as response:
            values = [float(series["value"][1]) for series in json.load(response)["data"]["result"]]
        return [value for value in values if not math.isnan(value)]

    try:
        wait_until(find_address)
        url = f"http://{find_address()[1]}/api/v1/query?"
        yield query
    finally:
        process.kill()
        process.wait()


@requires_prometheus
def test_every_dashboard_query_returns_data(client, query_prometheus):
    name = 'load "é"} 1\n\\\0'  # Unescaped, this label value would make the scrape fail.
    model = client.create_model(name, [attnd.Layer(2, 1, 16)], fingerprint="weights")
    sequence = model.open_sequence()
    q, kv = np.ones((1, 2, 16), np.float32), np.ones((1, 1, 16), np.float32)
    empty_queries = [
        target["expr"].replace("$instance", ".+").replace("$__rate_interval", "20s")
        for path in DASHBOARDS
        for panel in json.loads(path.read_text())["panels"]
        for target in panel["targets"]
    ]
    assert len(empty_queries) >= 15

    def generate_traffic_and_retry_queries():
        model.prefill(0, model.open_sequence([1, 2]), q, kv, kv)
        model.decode(0, sequence, q, kv, kv)
        with pytest.raises(attnd.Error, match="can never fit"):
            sequence.reserve(2**30)
        empty_queries[:] = [query for query in empty_queries if not query_prometheus(query)]
        return not empty_queries

    try:
        wait_until(generate_traffic_and_retry_queries, timeout=90)
    except AssertionError:
        pytest.fail(f"no data for {empty_queries}")
    assert query_prometheus('attnd_refusals_total{reason="CAN_NEVER_FIT"} > 0')
    assert query_prometheus('attnd_tokens_total{model=~"load .*é.*"} > 0')
    assert query_prometheus("attnd_start_time_seconds > time() - 600")
    assert not query_prometheus("ALERTS")
