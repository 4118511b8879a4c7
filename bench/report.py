"""Shows that `laterank report` streams: its peak memory on a simulated debug log, and on a tenth of it.

    python -m bench.report [--calls 5000000] [--gpus 64]

Each figure is the peak of a whole process, the embedded ClickHouse included. It exits 1 above 1 GB.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from bench.costs import measure

LIMIT_MB = 1000
_OPS = ("AllReduce", "AllGather", "ReduceScatter", "Send", "Recv")


def write_logs(folder: Path, calls: int, gpus: int) -> None:
    """One file for each GPU, with a communicator of all of them and one for each host."""
    folder.mkdir()
    for gpu in range(gpus):
        local, pid = gpu % 8, 7000 + gpu % 8
        prefix = f"sim-{gpu // 8:03}:{pid}:{pid} [{local}] NCCL INFO"
        comms = [
            (0xA000, gpu, gpus, 0x9F3C5A7E12B4D6E8),
            (0xB000, local, 8, 0x1F3C5A7E00000000 + (gpu // 8 << 16)),
        ]
        with (folder / f"sim-{gpu // 8:03}.{pid}.log").open("w") as file:
            for pointer, rank, nranks, comm_id in comms:
                file.write(
                    f"{prefix} ncclCommInitRank comm {pointer:#x} rank {rank} nranks {nranks} cudaDev {local}"
                    f" nvmlDev {local} busId {local + 1:x}b000 commId {comm_id:#x} - Init COMPLETE\n"
                )
            for call in range(len(range(gpu, calls, gpus))):
                op = _OPS[call % len(_OPS)]
                pointer, rank, nranks, _ = comms[op in ("AllGather", "ReduceScatter")]
                root = {"Send": rank + call // 5, "Recv": rank - call // 5}.get(op, 0) % nranks
                buffer = 0x7F10A0000000 + call * 2654435761 % 4096 * 2**20
                file.write(
                    f"{1772445600 + call / 100:.6f} {prefix} {op}: opCount {call:x} sendbuff {buffer:#x}"
                    f" recvbuff {buffer + 2**19:#x} count {1024 << call % 13} datatype 9 op 0 root {root}"
                    f" comm {pointer:#x} [nranks={nranks}] stream 0x55d0c0ffee00\n"
                )


def rows_written(out: Path) -> int:
    rows = 0
    for path in out.glob("analysis_all_*.csv"):
        with path.open("rb") as file:
            rows += sum(1 for _ in file) - 1
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--calls", type=int, default=5_000_000)
    parser.add_argument("--gpus", type=int, default=64, choices=range(8, 4097, 8), metavar="8,16,...")
    options = parser.parse_args()
    peaks = []
    print(f"{'calls':>10}  {'from':<9}{'peak MB':>8}{'CPU s':>8}")
    for calls in (options.calls // 10, options.calls):
        with tempfile.TemporaryDirectory() as scratch:
            logs, db = Path(scratch, "simulated"), Path(scratch, "db")
            write_logs(logs, calls, options.gpus)
            measure("laterank", "run", logs, "--db", db)
            for name, target in {"the logs": [logs], "a store": ["simulated", "--db", db]}.items():
                out = Path(scratch, name)
                cost = measure("laterank", "report", *target, "--out", out)
                if (rows := rows_written(out)) != calls:
                    sys.exit(f"the report has {rows:,} of {calls:,} calls")
                print(f"{calls:>10,}  {name:<9}{cost.peak_mb:>8.0f}{cost.cpu_s:>8.1f}", flush=True)
                peaks.append(cost.peak_mb)
    print(f"Ten times the calls take {max(peaks[2:]) / max(peaks[:2]):.2f} times the memory.")
    print(f"The peak is {max(peaks) / LIMIT_MB:.2f} of the 1 GB limit.")
    return int(max(peaks) > LIMIT_MB)


if __name__ == "__main__":
    sys.exit(main())
