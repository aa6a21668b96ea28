"""Times transformers' generate() with attnd and with PyTorch's SDPA."""

import argparse
import itertools
import statistics
import time
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM
from transformers.generation.streamers import BaseStreamer

import attnd
import attnd.transformers

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKEN_COUNT = 48
SYSTEM_PROMPT_LENGTH = 4000
QUESTION_LENGTH = 30


class TimestampStreamer(BaseStreamer):
    """Records the time of each put(). generate() calls it for the prompt and for each new token."""

    def __init__(self) -> None:
        self.timestamps: list[float] = []

    def put(self, value: Any) -> None:
        self.timestamps.append(time.perf_counter())

    def end(self) -> None:
        """Does nothing, because no output is buffered."""


class GenerationResult(NamedTuple):
    first_token_seconds: float
    tokens_per_second: float  # After the first token.
    token_ids: torch.Tensor  # The prompt and the generated tokens.


def time_generation(model: Any, prompt: torch.Tensor) -> GenerationResult:
    streamer = TimestampStreamer()
    token_ids = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        streamer=streamer,
        min_new_tokens=NEW_TOKEN_COUNT,
        max_new_tokens=NEW_TOKEN_COUNT,
    )
    first_token_seconds, *decode_seconds = (
        end - start for start, end in itertools.pairwise(streamer.timestamps)
    )
    return GenerationResult(first_token_seconds, 1 / statistics.mean(decode_seconds), token_ids)


def make_random_prompt(length: int) -> torch.Tensor:
    return torch.randint(100, 40_000, (1, length))


def time_prefix_caching(model: Any, client: attnd.Client) -> None:
    """Prints the time to the first token with an uncached and with a cached system prompt."""

    def ask_question(context: torch.Tensor) -> GenerationResult:
        prompt = torch.cat([context, make_random_prompt(QUESTION_LENGTH)], dim=1)
        return time_generation(model, prompt)

    attnd.transformers.attach(model, client, share_prefixes=True)
    system_prompt = make_random_prompt(SYSTEM_PROMPT_LENGTH)
    cold_seconds = ask_question(system_prompt).first_token_seconds
    second_request = ask_question(system_prompt)
    next_turn = ask_question(second_request.token_ids)
    title = f"First token after a system prompt of {SYSTEM_PROMPT_LENGTH} tokens"
    print(f"\n{title}: {cold_seconds:.3f} s")
    for name, result in (("a second request", second_request), ("its next turn", next_turn)):
        seconds = result.first_token_seconds
        print(f"  for {name}: {seconds:.3f} s, {cold_seconds / seconds:.0f} times faster")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "contexts",
        nargs="*",
        type=int,
        default=[64, 250, 500, 1000, 2000, 7500],
        help="prompt lengths, in tokens",
    )
    parser.add_argument("--server", required=True, help="the server's address")
    args = parser.parse_args()
    client = attnd.connect(args.server)
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL_NAME, dtype=torch.bfloat16)
    time_generation(model, torch.ones((1, 8), dtype=torch.long))  # Warm-up.
    print(f"{'':8}{'first token, s':>20}{'tokens/s':>20}")
    print(f"{'context':8}{'SDPA':>10}{'attnd':>10}{'SDPA':>10}{'attnd':>10}{'speed-up':>10}")
    for prompt_length in args.contexts:
        prompt = make_random_prompt(prompt_length)
        sdpa_result = time_generation(model, prompt)
        attnd.transformers.attach(model, client)
        attnd_result = time_generation(model, prompt)
        attnd.transformers.detach(model)
        cells = (
            sdpa_result.first_token_seconds,
            attnd_result.first_token_seconds,
            sdpa_result.tokens_per_second,
            attnd_result.tokens_per_second,
            attnd_result.tokens_per_second / sdpa_result.tokens_per_second,
        )
        print(f"{prompt_length:<8}" + "".join(f"{cell:10.2f}" for cell in cells), flush=True)
    time_prefix_caching(model, client)


if __name__ == "__main__":
    main()
