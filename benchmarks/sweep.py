"""Times many workloads through every interface, and ranks them by their fraction of the roofline.

An interface's roofline time for a workload is the sum of the kernel's roofline time, the time to
transfer the tensors, and the interface's "floor": its time for the smallest possible call.
"""

import argparse
import json
import socket
import statistics
import sys
import threading
from pathlib import Path
from typing import Any, NamedTuple

import torch
from frontends import prepare_client_step, prepare_transformers_step
from native import NativeBench, WorkloadShape
from sweep_workloads import SMALLEST_WORKLOAD, list_sweep_workloads
from timing import measure_median_ms, sample_median_ms

import attnd

SECONDS_PER_MEASUREMENT = 0.1
# The interfaces that attnd_bench times, and its column for each.
NATIVE_COLUMNS = {
    "in-process": "ms",
    "shared": "shared_ms",
    "stream": "stream_ms",
    "unary": "unary_ms",
}
FRONTENDS = {"Python": prepare_client_step, "transformers": prepare_transformers_step}
INTERFACES = [*NATIVE_COLUMNS, *FRONTENDS]


class WorkloadTimes(NamedTuple):
    shape: WorkloadShape
    native_measurements: dict[str, float]  # By attnd_bench's column names.
    ms_by_interface: dict[str, float]  # Omits an interface that cannot run the workload.


def measure_loopback_bytes_per_ms() -> float:
    """Returns the bandwidth of loopback TCP, between buffers that exceed the CPU's caches."""
    payload, receive_buffer = bytes(range(256)) * 2**19, memoryview(bytearray(2**27))
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as sender,
        listener.accept()[0] as receiver,
    ):

        def transfer_payload() -> None:
            thread = threading.Thread(target=sender.sendall, args=(payload,))
            thread.start()
            receiver.recv_into(receive_buffer, 0, socket.MSG_WAITALL)
            thread.join()

        return len(payload) / measure_median_ms(transfer_payload, 0.3)


def time_interfaces(bench: NativeBench, client: attnd.Client, workload: str) -> WorkloadTimes:
    shape, measurements = bench.time_workload(workload)
    ms_by_interface = {name: measurements[column] for name, column in NATIVE_COLUMNS.items()}
    for name, prepare_step in FRONTENDS.items():
        with torch.inference_mode(), prepare_step(client, shape) as timed_step:
            if timed_step is not None:
                ms_by_interface[name] = sample_median_ms(timed_step, SECONDS_PER_MEASUREMENT)
    return WorkloadTimes(shape, measurements, ms_by_interface)


def compute_roofline_fractions(
    times: WorkloadTimes, floors_ms: dict[str, float], loopback_bytes_per_ms: float
) -> dict[str, float]:
    """Returns each interface's roofline time divided by its measured time."""
    shape, measurements, ms_by_interface = times
    # The Python frontends copy tensors through shared memory, which reads and writes each byte.
    copy_ms = 2 * shape.tensor_bytes / (measurements["roof_GB/s"] * 1e6)
    tcp_ms = shape.tensor_bytes / loopback_bytes_per_ms
    transfer_ms = dict.fromkeys(FRONTENDS, copy_ms) | {"stream": tcp_ms, "unary": tcp_ms}
    return {
        name: (floors_ms[name] + measurements["roof_ms"] + transfer_ms.get(name, 0)) / step_ms
        for name, step_ms in ms_by_interface.items()
    }


def print_ranking(rows: list[dict[str, Any]], floors_ms: dict[str, float]) -> None:
    title_width = max(len(row["title"]) for row in rows)

    def print_row(title: str, cells: list[str]) -> None:
        print(title.ljust(title_width) + "".join(cell.rjust(15) for cell in cells))

    print_row("ms, and % of the roofline", INTERFACES)
    for row in sorted(rows, key=lambda row: row["of_roof"]["in-process"]):
        cells = {name: f"{ms:.3f} {row['of_roof'][name]:4.0%}" for name, ms in row["ms"].items()}
        print_row(row["title"], [cells.get(name, "-") for name in INTERFACES])
    median_cells, under_half_cells = [], []
    for name in INTERFACES:
        fractions = [row["of_roof"][name] for row in rows if name in row["of_roof"]]
        median_cells.append(f"{statistics.median(fractions):.0%}" if fractions else "-")
        under_half_count = sum(fraction < 0.5 for fraction in fractions)
        under_half_cells.append(f"{under_half_count} of {len(fractions)}")
    print_row("median", median_cells)
    print_row("under half", under_half_cells)
    print_row("floor, ms", [f"{floors_ms[name]:.4f}" for name in INTERFACES])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "filters", nargs="*", help="time only the workloads whose title contains one of these"
    )
    parser.add_argument("--bench", required=True, help="the path of attnd_bench")
    parser.add_argument("--server", required=True, help="the server's address")
    parser.add_argument("--results", type=Path, required=True, help="the JSON file to write")
    args = parser.parse_args()
    titles = {
        workload: title
        for workload, title in list_sweep_workloads().items()
        if not args.filters or any(text in title for text in args.filters)
    }
    if not titles:
        parser.error(f"no workload's title contains any of {args.filters}")

    client = attnd.connect(args.server)
    loopback_bytes_per_ms = measure_loopback_bytes_per_ms()
    duration_flag = f"--duration={SECONDS_PER_MEASUREMENT}s"
    flags = [f"--server={args.server}", "--unary", "--rounds=1", duration_flag]
    rows: list[dict[str, Any]] = []
    with NativeBench(args.bench, *flags) as bench:
        trials = [time_interfaces(bench, client, SMALLEST_WORKLOAD) for _ in range(3)]
        floors_ms = {
            name: statistics.median(trial.ms_by_interface[name] for trial in trials)
            for name in INTERFACES
        }
        for index, (workload, title) in enumerate(titles.items()):
            print(f"{index + 1} of {len(titles)}: {workload}", file=sys.stderr)
            times = time_interfaces(bench, client, workload)
            rows.append(
                {
                    "title": title,
                    "workload": workload,
                    "ms": times.ms_by_interface,
                    "of_roof": compute_roofline_fractions(times, floors_ms, loopback_bytes_per_ms),
                    "roof_GB/s": times.native_measurements["roof_GB/s"],
                }
            )
    args.results.write_text(json.dumps({"floors": floors_ms, "rows": rows}, indent=1))
    print_ranking(rows, floors_ms)
    bandwidths = [row["roof_GB/s"] for row in rows]
    print(
        f"Memory: {min(bandwidths)} to {max(bandwidths)} GB/s. "
        f"TCP: {loopback_bytes_per_ms / 1e6:.1f} GB/s."
    )


if __name__ == "__main__":
    main()
