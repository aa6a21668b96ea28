"""Runs the programs in the docs as they are written, except for the servers' addresses."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, Server, raises_status

# The server addresses that the docs' programs connect to.
FIRST_ADDRESS, SECOND_ADDRESS = "127.0.0.1:7411", "127.0.0.1:7421"
INTERPRETERS = {"sh": ["bash", "-e", "-c"], "python": [sys.executable, "-c"]}
NEEDS_GRPCURL = pytest.mark.skipif(
    not shutil.which("grpcurl"), reason="grpcurl is not installed; conda-forge has it"
)
# Each example is a page and the heading of a section, or None for the whole page.
EXAMPLES = [
    ("quick-start.md", "Check the server"),
    ("quick-start.md", "Compute attention"),
    ("guides/frontend.md", None),
    ("guides/block-pools.md", "Run a forward pass"),
    ("guides/embedded.md", "Start an engine"),
    ("guides/prefix-caching.md", "Reuse a prefix"),
    ("guides/shared-memory.md", "Avoid copying inputs"),
    ("guides/copying-sequences.md", "Prefill on one server and decode on another"),
    ("guides/clusters.md", "Connect to a cluster"),
    pytest.param("guides/grpc.md", "With grpcurl", marks=NEEDS_GRPCURL),
    ("guides/grpc.md", "With generated Python stubs"),
    ("reference/python.md", "Example"),
    ("reference/errors.md", "Example"),
    ("reference/model-files.md", "Example"),
]


def extract_code(page, heading, language):
    """Concatenates the fenced blocks in `language` of one section, or of the whole page."""
    text = (ROOT / "docs" / page).read_text()
    if heading is not None:
        text = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return "".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))


@pytest.fixture(scope="module")
def server_addresses(tmp_path_factory):
    """Maps each address in the docs to that of a server which all the examples share."""
    directory = tmp_path_factory.mktemp("docs")
    servers = {address: Server(directory) for address in (FIRST_ADDRESS, SECOND_ADDRESS)}
    yield {address: server.address for address, server in servers.items()}
    for server in servers.values():
        server.stop()


@pytest.mark.parametrize(("page", "heading"), EXAMPLES)
def test_example_prints_documented_output(page, heading, server_addresses, tmp_path):
    for directory in ("build", "proto"):
        (tmp_path / directory).symlink_to(ROOT / directory)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    output = ""
    for language, interpreter in INTERPRETERS.items():
        program = extract_code(page, heading, language)
        program = program.replace("bin/attnctl", f"bin/attnctl --server={FIRST_ADDRESS}")
        program = re.sub(r"127\.0\.0\.1:\d+", lambda match: server_addresses[match[0]], program)
        if program:
            command = [*interpreter, program]
            output += subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
    assert output == extract_code(page, heading, "text") != ""


def load_frontend_guide(server):
    """Runs the frontend guide's program against `server`, and returns its global names."""
    program = extract_code("guides/frontend.md", None, "python")
    names = {}
    exec(program.replace(FIRST_ADDRESS, server.address), names)
    return names


def test_frontend_guide_recovers_after_server_restart(start_server):
    server = start_server()
    guide = load_frontend_guide(server)
    token_ids = [11, 12, 13, 14, 15, 16]
    expected_hidden, lost_sequence = guide["decode_with_recovery"](guide["first"].fork(), token_ids)

    server.stop()
    start_server(f"--listen={server.address}")
    hidden, sequence = guide["decode_with_recovery"](guide["first"], token_ids)
    assert sequence.handle not in (guide["first"].handle, lost_sequence.handle)
    assert sequence.length() == len(token_ids)
    np.testing.assert_allclose(hidden, expected_hidden, atol=0.05)


def test_frontend_guide_defers_request_while_cache_is_full(start_server):
    guide = load_frontend_guide(start_server("--cache_size=16MiB"))
    try_admit_request = guide["try_admit_request"]
    token_count = guide["model"].free_tokens()

    admitted_sequence = try_admit_request(token_count)
    assert try_admit_request(token_count) is None
    admitted_sequence.release()
    assert try_admit_request(token_count) is not None
    with raises_status("RESOURCE_EXHAUSTED"):
        try_admit_request(2 * token_count)
