"""Reads a process's memory, threads, file descriptors and CPU time from Linux's /proc."""

import contextlib
import dataclasses
import time
from pathlib import Path

MIB = 1 << 20


@dataclasses.dataclass(frozen=True)
class Usage:
    """A snapshot of one process's resources."""

    resident_bytes: int
    peak_resident_bytes: int
    shared_memory_bytes: int
    thread_count: int
    # Threads that serve gRPC calls or shared-memory connections. The other threads are gRPC's and
    # the backend's.
    call_thread_count: int
    descriptor_count: int


def read_thread_files(pid: int, file_name: str) -> list[str]:
    """Returns the text of /proc/PID/task/*/FILE_NAME, omitting threads that exit meanwhile."""
    texts = []
    for thread_directory in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):
            texts.append((thread_directory / file_name).read_text().strip())
    return texts


def read_usage(pid: int) -> Usage:
    directory = Path(f"/proc/{pid}")
    status = dict(line.split(":", 1) for line in (directory / "status").read_text().splitlines())

    def get_bytes(field: str) -> int:
        return int(status[field].split()[0]) << 10

    thread_names = read_thread_files(pid, "comm")
    return Usage(
        resident_bytes=get_bytes("VmRSS"),
        peak_resident_bytes=get_bytes("VmHWM"),
        shared_memory_bytes=get_bytes("RssShmem"),
        thread_count=len(thread_names),
        call_thread_count=thread_names.count("attnd-call") + thread_names.count("attnd-shm"),
        descriptor_count=len(list((directory / "fd").iterdir())),
    )


def reset_peak_memory(pid: int) -> None:
    """Sets the process's peak resident size to its current resident size."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def read_cpu_seconds(pid: int) -> float:
    """Returns the CPU time of all the process's threads, including those that have exited."""
    # This is the clock ID that clock_getcpuclockid returns, which Python does not wrap.
    return time.clock_gettime(~pid << 3 | 2)
