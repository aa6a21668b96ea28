"""Runs attnd_bench, the C++ program that parses workloads and times them, as a subprocess."""

import dataclasses
import json
import subprocess
from typing import Self


@dataclasses.dataclass(frozen=True)
class WorkloadShape:
    """A parsed workload. The fields are the keys of attnd_bench's `shape` column.

    0 or "" means that a feature is off. docs/reference/workloads.md describes the settings.
    """

    call: str  # "step", "append" or "stateless".
    cached: list[int]  # Each sequence's length before the step.
    new: list[int]  # The number of tokens that the step adds to each sequence.
    shared: int  # The length of the prefix that all sequences share.
    tree: bool  # Whether the new tokens form a binary speculation tree.
    mask: str  # The type of a stateless call's explicit mask.
    type: str  # The KV cache type.
    q_heads: int
    kv_heads: int
    dim: int  # The head size of Q and K.
    v_dim: int
    latent: bool  # Whether V is the first `v_dim` channels of K, as in MLA.
    window: int
    chunk: int
    softcap: float
    alibi: bool
    sinks: bool
    sinks_per_step: bool
    copies: int  # Steps cycle through this many copies of the data, to defeat the CPU's caches.
    threads: int
    tensor_bytes: int  # The total size of the step's input and output tensors.


class NativeBench:
    """An attnd_bench process that times one workload at a time. Use it as a context manager."""

    def __init__(self, program: str, *flags: str) -> None:
        self._process = subprocess.Popen(
            [program, "--piped", *flags], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self._column_names: list[str] = []

    def time_workload(self, workload: str) -> tuple[WorkloadShape, dict[str, float]]:
        """Returns the workload's shape, and its measurements by attnd_bench's column names."""
        print(workload, file=self._process.stdin, flush=True)
        self._column_names = self._column_names or self._read_row()
        row = dict(zip(self._column_names, self._read_row(), strict=True))
        del row["workload"]
        shape = WorkloadShape(**json.loads(row.pop("shape")))
        return shape, {name: float(cell) for name, cell in row.items()}

    def _read_row(self) -> list[str]:
        """Returns the next line's cells. If attnd_bench has exited, exits with its status."""
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            raise SystemExit(self._process.wait())
        return line.rstrip("\n").split("\t")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.communicate()
