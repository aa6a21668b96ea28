"""A real `vllm serve` with SmolLM2 on attnd, as a client of its HTTP API sees it."""

import concurrent.futures
import contextlib
import json
import os
import signal
import subprocess
import urllib.error
import urllib.request

import pytest
import torch
import transformers
from certificates import create_certificate
from conftest import HTTP_OPENER, find_free_ports, wait_until
from vllm_support import LONG_TEST_MARKS, VLLM_BIN, assert_matches_greedy_search, make_vllm_env

pytestmark = LONG_TEST_MARKS

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT_TOKEN_COUNT = 16
SHARED_PREFIX = "".join(f"Room {index} has {index * 7 % 11} chairs. " for index in range(16))
TOPICS = ["the sky", "rivers", "compilers", "bread", "chess", "volcanoes"]


class VllmServer:
    """A `vllm serve` process on a free loopback port, which logs to a file in `directory`."""

    def __init__(self, directory, **env):
        (port,) = find_free_ports(1)
        self.url, self.log_path = f"http://127.0.0.1:{port}", directory / "vllm.log"
        flags = ["--host=127.0.0.1", f"--port={port}", "--dtype=float32", "--max-model-len=512"]
        flags += ["--max-num-batched-tokens=96", "--max-num-seqs=8"]
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                [VLLM_BIN / "vllm", "serve", MODEL_NAME, *flags, "--enable-prompt-tokens-details"],
                stdout=log,
                stderr=log,
                env=make_vllm_env(**env),
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception_details):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def is_ready(self):
        assert self.process.poll() is None, self.log_path.read_text()
        return "Application startup complete" in self.log_path.read_text()

    def post_json(self, path, **body):
        data, headers = json.dumps(body).encode(), {"Content-Type": "application/json"}
        with HTTP_OPENER.open(urllib.request.Request(self.url + path, data, headers)) as response:
            return json.load(response)

    def complete_prompt(self, prompt):
        return self.post_json(
            "/v1/completions",
            prompt=prompt,
            max_tokens=OUTPUT_TOKEN_COUNT,
            temperature=0,
            logprobs=0,
            ignore_eos=True,
            return_token_ids=True,
        )


@pytest.fixture(scope="module")
def eager_model():
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(
            MODEL_NAME, dtype=torch.float32, attn_implementation="eager"
        )
    except OSError:
        pytest.skip("SmolLM2 cannot be downloaded")


def assert_concurrent_requests_match(vllm, eager_model):
    wait_until(vllm.is_ready, timeout=600)
    prompts = [
        f"{SHARED_PREFIX * (index % 2)}Here is a short essay about {topic}:"
        for index, topic in enumerate(TOPICS)
    ]
    with concurrent.futures.ThreadPoolExecutor(len(prompts)) as executor:
        responses = list(executor.map(vllm.complete_prompt, prompts))
    for response in responses:
        (choice,) = response["choices"]
        assert len(choice["token_ids"]) == OUTPUT_TOKEN_COUNT
        logprobs = choice["logprobs"]["token_logprobs"]
        assert_matches_greedy_search(
            eager_model, choice["prompt_token_ids"], choice["token_ids"], logprobs
        )
    details = [response["usage"]["prompt_tokens_details"] or {} for response in responses]
    assert sum(item.get("cached_tokens", 0) for item in details) > 0


def test_embedded_engine_matches_eager_attention(eager_model, tmp_path):
    env = {"ATTND_SERVER": "embedded", "ATTND_CACHE_SIZE": "256MiB", "ATTND_BACKEND": "cpu"}
    with VllmServer(tmp_path, **env) as vllm:
        assert_concurrent_requests_match(vllm, eager_model)
        schema = {"type": "object", "properties": {"is_blue": {"type": "boolean"}}}
        schema |= {"required": ["is_blue"], "additionalProperties": False}
        response = vllm.post_json(
            "/v1/chat/completions",
            messages=[{"role": "user", "content": "Is the sky blue?"}],
            response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
            temperature=0,
            max_tokens=32,
        )
        assert list(json.loads(response["choices"][0]["message"]["content"])) == ["is_blue"]


def test_secured_server_matches_eager_attention_until_it_restarts(
    eager_model, start_server, tmp_path
):
    create_certificate(tmp_path, "tls")
    (tmp_path / "token").write_text("0123456789abcdef\n")
    (tmp_path / "tokens").write_text("chat 0123456789abcdef")
    flags = [f"--tls_cert={tmp_path}/tls.crt", f"--tls_key={tmp_path}/tls.key"]
    flags += [f"--tokens={tmp_path}/tokens", "--cache_size=256MiB"]
    server = start_server(*flags)
    env = {"ATTND_TLS_CA": tmp_path / "tls.crt", "ATTND_TOKEN_FILE": tmp_path / "token"}
    with VllmServer(tmp_path, ATTND_SERVER=server.address, **env) as vllm:
        assert_concurrent_requests_match(vllm, eager_model)
        metrics = server.get_metrics()
        assert metrics['attnd_tokens_total{attention="full",backend="cpu",phase="decode"}'] > 0

        server.stop()
        start_server(*flags, f"--listen={server.address}")
        with pytest.raises(urllib.error.HTTPError, match="500"):
            vllm.complete_prompt(SHARED_PREFIX)
        vllm.process.wait(timeout=120)
        assert "vLLM must stop, because it cannot use its block pool" in vllm.log_path.read_text()
