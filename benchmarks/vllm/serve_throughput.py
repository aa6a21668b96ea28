"""Times `vllm serve` with `vllm bench serve`, on attnd and on vLLM's own CPU attention.

Each load runs twice. The second run finds its prompts in vLLM's prefix cache, so it times decoding.
"""

import argparse
import contextlib
import json
import os
import re
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETUPS = ["native", "embedded", "server", "embedded-int4"]
START_TIMEOUT_SECONDS = 600


class Load(NamedTuple):
    prefix_tokens: int  # All prompts start with the same tokens.
    unique_tokens: int
    output_tokens: int


LOADS = {
    "long": Load(0, 7000, 256),
    "shared": Load(6000, 1000, 256),
    "short": Load(0, 128, 64),
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=SETUPS)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--requests", type=int, default=16, help="the concurrent requests")
    parser.add_argument("--output-tokens", type=int, help="overrides each load's output length")
    paths = parser.add_argument_group("set by ./run bench-vllm")
    paths.add_argument("--vllm", required=True)
    paths.add_argument("--server", required=True)
    paths.add_argument("--cache-gibibytes", type=int, required=True)
    paths.add_argument("--baseline", type=Path, required=True)
    paths.add_argument("--output-directory", type=Path, required=True)
    return parser.parse_args()


def get_base_env() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith("ATTND_")}


def get_setup_env(setup: str, options: argparse.Namespace) -> dict[str, str]:
    if setup == "native":
        return {
            "PYTHONPATH": f"{options.baseline}:{Path(__file__).parent}",
            "NATIVE_ATTENTION_KERNEL": str(options.baseline / "native_attention_kernel.so"),
        }
    return {
        "ATTND_SERVER": options.server if setup == "server" else "embedded",
        "ATTND_BACKEND": "cpu",
        "ATTND_CACHE_SIZE": f"{options.cache_gibibytes}GiB",
        "ATTND_KV_TYPE": "int4" if setup == "embedded-int4" else "",
    }


@contextlib.contextmanager
def start_vllm(setup: str, options: argparse.Namespace) -> Iterator[tuple[int, str]]:
    """Runs `vllm serve`, and yields its port and the capacity of its KV cache in tokens."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [options.vllm, "serve", MODEL_NAME, "--host=127.0.0.1", f"--port={port}"]
    command += [f"--dtype={options.dtype}"]
    if setup == "native":
        command += [f"--kv-cache-memory-bytes={options.cache_gibibytes << 30}"]
    env = get_base_env() | get_setup_env(setup, options)
    log_path = options.output_directory / f"{setup}.log"
    with (
        log_path.open("w") as log,
        subprocess.Popen(command, env=env, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + START_TIMEOUT_SECONDS
            while "Application startup complete" not in (text := log_path.read_text()):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"vLLM did not start; see {log_path}")
                time.sleep(0.5)
            yield port, re.findall(r"KV cache size: ([\d,]+) tokens", text)[0]
        finally:
            process.terminate()


def measure_tokens_per_second(
    port: int, load_name: str, result_path: Path, options: argparse.Namespace
) -> float:
    load = LOADS[load_name]
    output_tokens = options.output_tokens or load.output_tokens
    flags = {
        "host": "127.0.0.1",
        "port": port,
        "model": MODEL_NAME,
        "dataset-name": "random",
        "seed": list(LOADS).index(load_name),  # Different loads share no prefix.
        "num-prompts": options.requests,
        "random-prefix-len": load.prefix_tokens,
        "random-input-len": load.unique_tokens,
        "random-output-len": output_tokens,
        "temperature": 0,
        "ready-check-timeout-sec": 0,
        "result-filename": result_path,
    }
    command = [options.vllm, "bench", "serve", "--ignore-eos", "--disable-tqdm"]
    command += ["--save-result", "--save-detailed"]
    command += [f"--{name}={value}" for name, value in flags.items()]
    log_path = result_path.with_suffix(".log")
    with log_path.open("w") as log:
        subprocess.run(command, env=get_base_env(), stdout=log, stderr=log, check=True)
    result = json.loads(result_path.read_text())
    if result["total_output_tokens"] != options.requests * output_tokens:
        raise SystemExit(f"some requests failed; see {log_path}")
    return float(result["output_throughput"])


def main() -> None:
    options = parse_options()
    options.output_directory.mkdir(parents=True, exist_ok=True)
    print("| Setup | Cache tokens | Load | Prompts | Output tokens/s | Ratio to native |")
    print("|---|---|---|---|---|---|", flush=True)
    rates: dict[tuple[str, str, str], float] = {}
    for setup in sorted(options.setups, key=SETUPS.index):
        with start_vllm(setup, options) as (port, capacity):
            for load_name in options.loads:
                for prompts in ("new", "cached"):
                    path = options.output_directory / f"{setup}-{load_name}-{prompts}.json"
                    rate = measure_tokens_per_second(port, load_name, path, options)
                    rates[setup, load_name, prompts] = rate
                    native_rate = rates.get(("native", load_name, prompts))
                    ratio = f"{rate / native_rate:.2f}" if native_rate else ""
                    cells = [setup, capacity, load_name, prompts, f"{rate:.1f}", ratio]
                    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
