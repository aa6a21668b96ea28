"""Runs vLLM from its own environment, and compares its completions with transformers."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from conftest import ROOT

VLLM_BIN = ROOT / "build" / "vllm_venv" / "bin"
LOGPROB_TOLERANCE = 1e-4
# These tests cost minutes, and `./run test --long` installs vLLM for them.
LONG_TEST_MARKS = [
    pytest.mark.long,
    pytest.mark.skipif(
        not (VLLM_BIN / "vllm").exists(), reason="`./run test --long` has not installed vLLM"
    ),
]


def make_vllm_env(**variables):
    """Returns an environment in which vLLM uses only the CPU and loopback, and reports no usage."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("ATTND_")}
    env |= {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    return env | {name: str(value) for name, value in variables.items()}


class EngineLauncher:
    """The client of fork_engines.py, which imports vLLM only once for any number of engines."""

    def __init__(self):
        self.process = subprocess.Popen(
            [VLLM_BIN / "python", Path(__file__).with_name("fork_engines.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=make_vllm_env(
                ATTND_SERVER="embedded",
                VLLM_LOGGING_STREAM="ext://sys.stderr",
                # The engine and its workers then need no new interpreter.
                VLLM_ENABLE_V1_MULTIPROCESSING=0,
                VLLM_WORKER_MULTIPROC_METHOD="fork",
            ),
        )

    def run_engine(self, options, requests, **env):
        """Returns the result of `fork_engines.run_job`. Raises RuntimeError if vLLM fails."""
        job = {"options": options, "requests": requests, "env": env}
        print(repr(job), file=self.process.stdin, flush=True)
        # Libraries such as Gloo print to standard output too.
        result = json.loads(next(line for line in self.process.stdout if line.startswith("{")))
        if "error" in result:
            raise RuntimeError(result["error"])
        return result

    def stop(self):
        self.process.communicate()


@torch.inference_mode()
def compute_logprobs(model, prompt_ids, token_ids):
    """Returns `[len(token_ids), vocabulary]`: the distribution from which each token was drawn."""
    input_ids = torch.tensor([prompt_ids + token_ids[:-1]])
    logits = model(input_ids, logits_to_keep=len(token_ids)).logits[0]
    return logits.float().log_softmax(dim=-1)


def compute_logprob_errors(model, prompt_ids, token_ids, logprobs):
    """Returns the absolute error of each of `logprobs`, and the model's own greedy tokens."""
    expected = compute_logprobs(model, prompt_ids, token_ids)
    errors = expected[range(len(token_ids)), token_ids] - torch.tensor(logprobs)
    return errors.abs(), expected.argmax(dim=-1).tolist()


def assert_matches_greedy_search(model, prompt_ids, token_ids, logprobs):
    errors, greedy_ids = compute_logprob_errors(model, prompt_ids, token_ids, logprobs)
    assert token_ids == greedy_ids
    assert errors.max() <= LOGPROB_TOLERANCE
