"""Builds vLLM's CPU attention kernel, and makes a vLLM plugin of it in a directory.

It runs in vLLM's environment, and takes the source distribution and that directory as arguments.
"""

import importlib
import subprocess
import sys
import tarfile
from pathlib import Path

import torch

SOURCE_DIRECTORY = Path(__file__).parent
# The kernel is compiled only for SmolLM2's head size, which saves minutes.
HEAD_SIZE = 64


def extract_kernel_sources(archive_path: Path, output_directory: Path) -> None:
    with tarfile.open(archive_path) as archive:
        for member in archive:
            _, separator, name = member.name.partition("/csrc/")
            is_needed = separator and name.startswith(("cpu/", "core/")) and ".." not in name
            if is_needed and (source := archive.extractfile(member)) is not None:
                (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
                (output_directory / name).write_bytes(source.read())


def generate_dispatch_header(directory: Path) -> None:
    sys.path.append(str(directory))
    generator = importlib.import_module("generate_cpu_attn_dispatch")
    vars(generator).update(HEAD_DIMS_32=[HEAD_SIZE], HEAD_DIMS_16=[], ISA_FOR_FP8=[])
    generator.main()


def get_instruction_set_flags() -> list[str]:
    """Returns the flags of the build that vLLM would load on this x86 processor."""
    flags = ["-mf16c", "-mavx2", "-mfma"]
    if torch.cpu._is_avx512_supported():
        flags += ["-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"]
    if torch.cpu._is_avx512_bf16_supported():
        flags += ["-mavx512bf16", "-mavx512vnni", "-mamx-bf16", "-mamx-tile"]
        flags += ["-DCPU_CAPABILITY_AMXBF16"]
    return flags


def compile_kernel(kernel_directory: Path, library_path: Path) -> None:
    torch_directory = Path(torch.__file__).parent
    include_directories = [
        kernel_directory,
        torch_directory / "include",
        torch_directory / "include/torch/csrc/api/include",
    ]
    command = ["g++", "-std=c++20", "-O3", "-DNDEBUG", "-fopenmp", "-fPIC", "-shared", "-w"]
    command += ["-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED", *get_instruction_set_flags()]
    command += [f"-I{directory}" for directory in include_directories]
    command += [str(SOURCE_DIRECTORY / "native_attention.cc"), "-o", str(library_path)]
    # PyTorch may have loaded the system's C++ runtime, which can be older than the compiler's.
    command += ["-static-libstdc++", "-Wl,--exclude-libs,ALL"]
    command += [f"-L{torch_directory / 'lib'}", "-lc10", "-ltorch_cpu"]
    subprocess.run(command, check=True)


def write_plugin_metadata(directory: Path) -> None:
    directory.mkdir(exist_ok=True)
    (directory / "METADATA").write_text("Metadata-Version: 2.1\nName: baseline\nVersion: 0\n")
    (directory / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\nbaseline = native_attention:get_platform_class_name\n"
    )


def main() -> None:
    archive_path, output_directory = map(Path, sys.argv[1:])
    library_path = output_directory / "native_attention_kernel.so"
    stamp_path, stamp = output_directory / ".built", f"{archive_path.name} {torch.__version__}"
    if not stamp_path.exists() or stamp_path.read_text() != stamp:
        print("Compiling vLLM's CPU attention kernel", flush=True)
        extract_kernel_sources(archive_path, output_directory / "csrc")
        generate_dispatch_header(output_directory / "csrc" / "cpu")
        compile_kernel(output_directory / "csrc", library_path)
        stamp_path.write_text(stamp)
    write_plugin_metadata(output_directory / "baseline-0.dist-info")


if __name__ == "__main__":
    main()
