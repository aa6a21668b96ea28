"""Generates text with a transformers model whose attention runs on an attnd server."""

import argparse
import sys
import time
import urllib.request
from typing import Any

import transformers

import attnd
import attnd.transformers

EXIT_MODEL_UNAVAILABLE = 3  # `./run demo` checks for this exit status.


def read_metrics(url: str) -> dict[str, float]:
    """Returns the value of each Prometheus series. The request bypasses any HTTP proxy."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url) as response:
        lines = response.read().decode().splitlines()
    samples = (line.rsplit(" ", 1) for line in lines if line and not line.startswith("#"))
    return {series: float(value) for series, value in samples}


def print_latencies(metrics: dict[str, float]) -> None:
    """Prints the server's mean latency for one layer's step, by phase and stage."""

    def sum_series(name: str, phase: str) -> float:
        return sum(
            value
            for series, value in metrics.items()
            if series.startswith(f"attnd_{name}{{") and f'phase="{phase}"' in series
        )

    stages = ("queue", "kernel", "request")
    print(f"\n{'mean server latency per layer':32}" + "".join(f"{stage:>12}" for stage in stages))
    for phase in ("prefill", "decode"):
        if step_count := sum_series("request_seconds_count", phase):
            means_us = (
                sum_series(f"{stage}_seconds_sum", phase) / step_count * 1e6 for stage in stages
            )
            label = f"{phase} ({step_count:.0f} steps)"
            print(f"{label:32}" + "".join(f"{mean:9.1f} µs" for mean in means_us))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=96, help="the maximum number to generate")
    parser.add_argument("--server", default="127.0.0.1:7411")
    parser.add_argument("--metrics", default="http://127.0.0.1:7412/metrics")
    args = parser.parse_args()

    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.model)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    except OSError as error:
        print(f"Cannot load {args.model}: {str(error).splitlines()[0]}", file=sys.stderr)
        return EXIT_MODEL_UNAVAILABLE

    attnd.transformers.attach(model, attnd.connect(args.server))

    if tokenizer.chat_template:
        chat = [{"role": "user", "content": args.prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(args.prompt, return_tensors="pt")
    print(f"\n> {args.prompt}\n")
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    start_time = time.perf_counter()
    output = model.generate(**inputs, max_new_tokens=args.tokens, streamer=streamer)
    seconds = time.perf_counter() - start_time
    token_count = output.shape[1] - inputs["input_ids"].shape[1]
    print(f"\n{token_count} tokens in {seconds:.1f} s: {token_count / seconds:.1f} tokens/s")
    print_latencies(read_metrics(args.metrics))
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except attnd.Error as error:
        sys.exit(str(error))
