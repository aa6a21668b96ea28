"""Compares attnd, in-process and through a server, with baseline libraries and the roofline."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from baselines import openvino_paged, openvino_runtime, openvino_sdpa, pytorch
from baselines.ggml import GgmlLibrary
from baselines.problem import AttentionProblem, Variant, is_supported_by_baselines
from native import NativeBench, WorkloadShape
from timing import measure_median_ms, measure_seconds

STANDARD_WORKLOADS = [
    "decode-batch",
    "decode-long",
    "decode-short",
    "decode-int8",
    "decode-fp8",
    "decode-int4",
    "mla-128",
    "mla-16",
    "prefill-2k",
    "prefill-window",
    "prefill-chunk",
    "shared-prefix",
]
SECONDS_PER_VARIANT = 0.4
SLOW_STEP_MS = 300  # A step that takes at least this long is timed only once.

# Yields each way in which one library can compute a problem.
VariantGenerator = Callable[[AttentionProblem], Iterator[Variant]]


def generate_pytorch_variants(problem: AttentionProblem) -> Iterator[Variant]:
    """Also tries f32 if the CPU has no native arithmetic in the problem's dtype."""
    yield from pytorch.generate_variants(problem)
    if not openvino_runtime.has_native_arithmetic(problem.dtype):
        for variant in pytorch.generate_variants(problem.convert_to_f32()):
            yield dataclasses.replace(variant, name=f"f32, {variant.name}")


def generate_openvino_variants(problem: AttentionProblem) -> Iterator[Variant]:
    if not openvino_runtime.has_native_arithmetic(problem.dtype):
        problem = problem.convert_to_f32()
    yield from openvino_paged.generate_variants(problem)
    yield from openvino_sdpa.generate_variants(problem)


def time_variants(
    library_name: str, generate_variants: VariantGenerator, problem: AttentionProblem
) -> Iterator[dict[str, Any]]:
    """Yields a result for each variant whose output is within the problem's tolerance."""
    for variant in generate_variants(problem):
        error = problem.compute_error(variant.get_output(variant.run_step()))
        if not error <= problem.tolerance:  # The negation also rejects NaN.
            message = f"Skipping {library_name} ({variant.name}): its relative error is {error:.1%}"
            print(message, file=sys.stderr)
            continue
        step_ms = measure_seconds(variant.run_step) * 1e3
        if step_ms < SLOW_STEP_MS:
            step_ms = measure_median_ms(variant.run_step, SECONDS_PER_VARIANT)
        yield {"ms": step_ms, "form": variant.name, "error": error}


def time_baselines(
    baselines: dict[str, VariantGenerator], shape: WorkloadShape
) -> dict[str, dict[str, Any]]:
    """Returns the result of each library's fastest variant, omitting a library that has none."""
    if not is_supported_by_baselines(shape):
        return {}
    torch.set_num_threads(shape.threads)
    problem = AttentionProblem(shape)
    fastest_results = {}
    for name, generate_variants in baselines.items():
        if results := list(time_variants(name, generate_variants, problem)):
            fastest_results[name] = min(results, key=lambda result: result["ms"])
    return fastest_results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", default=STANDARD_WORKLOADS, help="in the syntax of attnctl bench"
    )
    parser.add_argument("--bench", required=True, help="the path of attnd_bench")
    parser.add_argument("--server", required=True, help="the server's address")
    parser.add_argument("--ggml", type=Path, help="the directory that contains libggml-cpu.so")
    parser.add_argument("--results", type=Path, required=True, help="the JSON file to write")
    args = parser.parse_args()

    baselines: dict[str, VariantGenerator] = {
        "PyTorch": generate_pytorch_variants,
        "OpenVINO": generate_openvino_variants,
    }
    versions = [f"PyTorch {pytorch.VERSION}", f"OpenVINO {openvino_runtime.VERSION}"]
    if args.ggml:
        ggml = GgmlLibrary(args.ggml)
        baselines["llama.cpp"] = ggml.generate_variants
        versions.append(f"llama.cpp's ggml {ggml.version}")
    print(f"{'; '.join(versions)}. Times are in ms.")
    print("The speed-up is that of in-process attnd over the fastest baseline.")
    title_width = max(len(name) for name in ["workload", *args.workloads])

    def print_row(title: str, cells: list[str]) -> None:
        print(title.ljust(title_width) + "".join(cell.rjust(11) for cell in cells), flush=True)

    attnd_columns = ["GB/s", "GFLOP/s", "attnd", "of roof", "shared", "gRPC"]
    print_row("workload", [*attnd_columns, *baselines, "speed-up"])
    rows = []
    flags = [f"--server={args.server}", "--duration=100ms"]
    with NativeBench(args.bench, *flags) as bench, torch.inference_mode():
        for workload in args.workloads:
            shape, measurements = bench.time_workload(workload)
            results = time_baselines(baselines, shape)
            rows.append({"workload": workload, **measurements, "peers": results})
            # This workload fits in the CPU's caches, so memory bandwidth does not limit it.
            is_in_cpu_cache = workload.startswith("decode-short")
            best_baseline_ms = min((result["ms"] for result in results.values()), default=0)
            cells = [
                *(f"{measurements[name]:.0f}" for name in ("roof_GB/s", "roof_GFLOP/s")),
                f"{measurements['ms']:.3f}",
                "in cache" if is_in_cpu_cache else f"{measurements['of_roof']:.0%}",
                *(f"{measurements[name]:.3f}" for name in ("shared_ms", "stream_ms")),
                *(f"{results[name]['ms']:.3f}" if name in results else "-" for name in baselines),
                f"{best_baseline_ms / measurements['ms']:.1f}x" if best_baseline_ms else "-",
            ]
            print_row(workload, cells)
    args.results.write_text(json.dumps({"versions": versions, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
