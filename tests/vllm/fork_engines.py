"""Runs the job on each line of standard input in a fork, and prints its result as JSON.

This program runs in vLLM's environment. Importing vLLM takes much longer than a small model does.
"""

import ast
import json
import multiprocessing
import os
import sys
import traceback

import vllm.model_executor.models.transformers
from vllm.model_executor.models import registry

import attnd.vllm._worker  # noqa: F401

# vLLM would import itself again to inspect each architecture.
registry._run_in_subprocess = lambda function: function()
LLM, SamplingParams = vllm.LLM, vllm.SamplingParams


def get_token_logprobs(token_ids, distributions):
    pairs = zip(token_ids, distributions or [], strict=False)
    return [distribution[token_id].logprob for token_id, distribution in pairs]


def run_job(options, requests, env):
    """Starts an `LLM` with `options`, and runs all `requests` together.

    Each request has `prompt_ids` and the arguments of `SamplingParams`.
    """
    os.environ |= env
    engine = LLM(**options, disable_log_stats=False)
    try:
        prompts = [{"prompt_token_ids": request.pop("prompt_ids")} for request in requests]
        parameters = [SamplingParams(**request, logprobs=0) for request in requests]
        outputs = engine.generate(prompts, parameters, use_tqdm=False)
        completions = [
            {
                "prompt_ids": output.prompt_token_ids,
                "token_ids": list(choice.token_ids),
                "logprobs": get_token_logprobs(choice.token_ids, choice.logprobs),
            }
            for output in outputs
            for choice in output.outputs
        ]
        metrics = {metric.name: getattr(metric, "value", None) for metric in engine.get_metrics()}
        return {
            "completions": completions,
            "prompt_logprobs": [
                get_token_logprobs(output.prompt_token_ids[1:], list(output.prompt_logprobs)[1:])
                for output in outputs
                if output.prompt_logprobs
            ],
            "preemption_count": metrics["vllm:num_preemptions"],
            "cached_token_count": sum(output.num_cached_tokens for output in outputs),
            "block_count": engine.llm_engine.vllm_config.cache_config.num_gpu_blocks,
        }
    finally:
        engine.llm_engine.engine_core.shutdown()


def print_job_result(job):
    try:
        result = run_job(**job)
    except Exception:
        result = {"error": traceback.format_exc()}
    print(json.dumps(result), flush=True)


def main():
    for line in sys.stdin:
        process = multiprocessing.get_context("fork").Process(
            target=print_job_result, args=[ast.literal_eval(line)]
        )
        process.start()
        process.join()
        if process.exitcode != 0:
            sys.exit(f"the engine's exit status is {process.exitcode}")


if __name__ == "__main__":
    main()
