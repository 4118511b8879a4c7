"""The rows that the stages hand to the store, as Arrow schemas by table name.

A new column is declared here and added by a migration; docs/sql.md has the steps. Each table is read back
through the view of the same name. Where rows share a key, the highest `version` wins. It grows with the
evidence behind the row, so a partial replay never overwrites a finished result.
"""

import pyarrow as pa

# Text with few distinct values. The store takes it dictionary-encoded or plain.
NAME = pa.dictionary(pa.int32(), pa.string())
TIME = pa.timestamp("us", "UTC")
_INT, _LONG, _REAL, _TEXT = pa.int32(), pa.int64(), pa.float64(), pa.string()

Rows = dict[str, pa.Table]
# The tables with a row for each operation of each rank.
RECORD_TABLES = ("collectives", "calls")


def _schema(required: dict[str, pa.DataType], nullable: dict[str, pa.DataType]) -> pa.Schema:
    return pa.schema(
        [pa.field(name, kind, nullable=False) for name, kind in required.items()]
        + [pa.field(name, kind) for name, kind in nullable.items()]
    )


# `labels` is a JSON object with sorted keys, which the views show as a map.
_LOCATION = {"node": NAME, "cluster": NAME, "labels": NAME}
_PROCESS = {"job": NAME, "host": NAME, "pid": _INT}
_WINDOW = {"window_start": TIME, "window_end": TIME}
_COMM = {"comm": NAME, "nranks": _INT, "nnodes": _INT}
_LINE = {"path": NAME, "file_id": pa.uint64(), "offset": _LONG, "read_at": TIME}
_VERSION = {"version": _LONG}
_BOUNDS = {"score_low": _REAL, "score_high": _REAL}
_SUSPECT = pa.struct({"host": _TEXT, "node": _TEXT, "pid": _INT, "gpu": _TEXT, "score": _REAL})

SCHEMAS: dict[str, pa.Schema] = {
    # Key: job, host, pid, comm, rank, op, seq, ts, exec_us, bytes. The view derives the bandwidths.
    "collectives": _schema(
        _PROCESS
        | _COMM
        | {"rank": _INT, "op": NAME, "seq": _LONG, "bytes": _LONG, "exec_us": _LONG, "ts": TIME},
        _LOCATION
        | {"comm_name": NAME, "peer": _INT, "timing": NAME, "algo": NAME, "proto": NAME}
        # Verbose records only: from the CPU's enqueue to the kernel's start, and from its stop to the dump.
        | {"queue_us": _LONG, "dump_delay_us": _LONG},
    ),
    # Key: job, file_id, offset, op, count, datatype, opcount.
    # `ordinal` counts from 0 for each process, communicator and op.
    "calls": _schema(
        _PROCESS
        | _LINE
        | {"line": _LONG, "op": NAME, "opcount": pa.uint64(), "count": _LONG, "datatype": _INT}
        | {"nranks": _INT, "comm_ptr": pa.uint64(), "sendbuff": pa.uint64(), "recvbuff": pa.uint64()},
        _LOCATION
        | {"comm": NAME, "rank": _INT, "gpu": NAME, "peer": _INT, "bytes": _LONG, "ts": TIME}
        | {"ordinal": _LONG, "device": _INT},
    ),
    # Key: job, file_id, offset, kind, message. `detail` is a JSON object.
    "events": _schema(
        {"job": NAME, "kind": NAME, "message": _TEXT, "detail": _TEXT} | _LINE,
        _LOCATION | {"host": NAME, "pid": _INT, "ts": TIME},
    ),
    # Key: job, file_id, offset, kind, channel, rank, peer. `kind` is ring, tree or link.
    "topology": _schema(
        _PROCESS | _LINE | {"kind": NAME, "channel": _INT, "rank": _INT, "peer": _INT},
        _LOCATION | {"comm": NAME, "transport": NAME, "gdr": pa.bool_()},
    ),
    # Key: job, file_id, offset.
    "rejects": _schema({"job": NAME, "reason": _TEXT} | _LINE, _LOCATION | {"host": NAME, "text": _TEXT}),
    # Key: agent; the latest wins. `state` is running, finished (after --once) or silent.
    "agents": _schema(
        {"agent": _TEXT, "node": NAME, "version": NAME, "last_seen": TIME, "lag_s": _REAL, "state": NAME}
        | {"files": _LONG, "unreadable_files": _LONG, "lost_bytes": _LONG, "updated_at": TIME},
        {"cluster": NAME, "labels": NAME},
    ),
    # Key: node, device, metric, ts.
    "node_health": _schema(
        {"node": NAME, "device": NAME, "metric": NAME, "ts": TIME},
        {"cluster": NAME, "labels": NAME, "value": _REAL, "text": _TEXT},
    ),
    # Key: job, window_start, host, pid, comm, rank, op. `exec_us` and `bytes` are sums.
    "rank_windows": _schema(
        _PROCESS
        | _WINDOW
        | _COMM
        | {"rank": _INT, "op": NAME, "ops": _LONG, "bytes": _LONG, "exec_us": _LONG, "last_seq": _LONG}
        | {"exec_us_p50": _LONG, "exec_us_p99": _LONG, "coverage": _REAL}
        | _VERSION,
        _LOCATION | {"gpu": NAME, "busbw_gbs": _REAL, "wait_us": _LONG, "late_us": _LONG},
    ),
    # The fastest operation of each size, which is the transfer without the waiting.
    # Key: job, window_start, comm, op, size_class, rank, peer; the last two are set for Send alone.
    # `ops` and `total_bytes` count each collective once. `bytes` and `exec_us` describe the fastest.
    "transfers": _schema(
        {"job": NAME, "attempt": NAME, "op": NAME, "size_class": _INT, "ops": _LONG, "total_bytes": _LONG}
        | {"bytes": _LONG, "exec_us": _LONG, "busbw_gbs": _REAL}
        | _WINDOW
        | _COMM
        | _VERSION,
        {"rank": _INT, "peer": _INT},
    ),
    # Key: job, window_start, host, pid, slot. `slot` tells apart the ranks that share a process.
    "scores": _schema(
        _PROCESS | _WINDOW | {"attempt": NAME, "slot": _INT, "coverage": _REAL} | _VERSION,
        _LOCATION
        | {"gpu": NAME, "score": _REAL, "own_us": _LONG, "wait_us": _LONG, "late_us": _LONG}
        | _BOUNDS,
    ),
    # Key: job, attempt, window_start. The three shares of wall time are means over the GPUs.
    "job_windows": _schema(
        {"job": NAME, "attempt": NAME, "gpus": _INT, "records": _LONG, "coverage": _REAL}
        | _WINDOW
        | _VERSION,
        {
            "step_us": _LONG,
            "own_share": _REAL,
            "transfer_share": _REAL,
            "wait_share": _REAL,
            "top_score": _REAL,
        },
    ),
    # Which process has which rank. Key: job, comm, rank, host, pid. `stage` is the pipeline-parallel stage.
    "members": _schema(
        _PROCESS | {"attempt": NAME, "comm": NAME, "rank": _INT, "nranks": _INT, "slot": _INT} | _VERSION,
        _LOCATION | {"gpu": NAME, "comm_name": NAME, "nnodes": _INT, "stage": _INT},
    ),
    # Key: job, id. See laterank.model.incidents.Incident, which also describes `evidence`, a JSON object.
    "incidents": _schema(
        {"job": NAME, "attempt": NAME, "id": _TEXT, "verdict": NAME, "summary": _TEXT, "evidence": _TEXT}
        | {"suspects": pa.list_(_SUSPECT), "pages": pa.bool_()}
        | {"onset_at": TIME, "opened_at": TIME, "updated_at": TIME}
        | _VERSION,
        _LOCATION
        | {"host": NAME, "pid": _INT, "gpu": NAME, "score": _REAL, "coverage": _REAL}
        | {"gpu_hours_lost": _REAL, "gpu_hours_per_hour": _REAL, "resolved_at": TIME, "resolution": NAME}
        | _BOUNDS
        | {"ended_at": TIME},
    ),
    # Key: job, attempt. Parts of a job may be seen before the communicator that joins them. A part's
    # row then gets `merged_into`: the view hides it, and the other views show that attempt in its place.
    "jobs": _schema(
        {"job": NAME, "attempt": NAME, "gpus": _INT, "nodes": _INT, "verdict": NAME, "updated_at": TIME}
        | {"records": _LONG, "late_records": _LONG}
        | _VERSION,
        {"started_at": TIME, "ended_at": TIME, "coverage": _REAL, "gpu_hours_lost": _REAL, "step_us": _LONG}
        # `missing` says what to collect when the verdict is insufficient_data.
        | {"cluster": NAME, "labels": NAME, "missing": _TEXT, "merged_into": NAME}
        # One of laterank.model.job_states. NULL in rows from before it was stored.
        | {"state": NAME}
        # The names in laterank.model.blind_spots.
        | {"blind_spots": pa.list_(_TEXT)},
    ),
    # Key: job, id, which are an incident's. See laterank.model.culprit.Culprit.
    "culprits": _schema(
        {"job": NAME, "id": _TEXT, "kind": NAME, "hosts": pa.list_(_TEXT), "firm": pa.bool_()}
        | {"reason": _TEXT}
        | _VERSION,
        {"name": NAME, "host": NAME, "node": NAME, "gpu": NAME},
    ),
    # Key: node, cluster. `node` is cut at the first dot. Without a cluster, the labels apply to any.
    "node_labels": _schema({"node": NAME} | _VERSION, {"cluster": NAME, "labels": NAME}),
    # Key: run_id, op, bytes, datatype, in_place. `run_id` is derived from the content of the run.
    "baselines": _schema(
        {"run_id": _TEXT, "hosts": pa.list_(_TEXT), "op": NAME, "nranks": _INT, "bytes": _LONG}
        | {"datatype": NAME, "in_place": pa.bool_(), "busbw_gbs": _REAL, "path": _TEXT, "read_at": TIME},
        {"time_us": _REAL, "wrong": _LONG, "measured_at": TIME},
    ),
    # Key: run_id. `status` is complete, failed or unfinished.
    "baseline_runs": _schema(
        {"run_id": _TEXT, "hosts": pa.list_(_TEXT), "status": NAME, "path": _TEXT, "read_at": TIME},
        {"op": NAME, "nranks": _INT, "nccl_version": _TEXT, "message": _TEXT, "measured_at": TIME},
    ),
}

# Alerting, draining and operators write these, so the sink refuses rows for them from Kafka.
ALERT_SCHEMAS: dict[str, pa.Schema] = {
    # Key: id. `node` is a host list as it was typed, and `nodes` holds its names.
    "silences": _schema(
        {"id": _TEXT, "starts_at": TIME, "ends_at": TIME, "comment": _TEXT} | _VERSION,
        {"job": _TEXT, "node": _TEXT, "nodes": pa.list_(_TEXT), "labels": NAME},
    ),
    # Key: id.
    "repairs": _schema(
        {"id": _TEXT, "node": _TEXT, "repaired_at": TIME, "comment": _TEXT, "removed": pa.bool_()} | _VERSION,
        {},
    ),
    # Key: incident, dry_run. See laterank.sinks.nodes.drain_guards.Drain.
    "drains": _schema(
        {"incident": _TEXT, "job": _TEXT, "node": _TEXT, "action": NAME, "dry_run": pa.bool_(), "state": NAME}
        | {"reason": _TEXT, "detail": _TEXT, "decided_at": TIME}
        | _VERSION,
        {"cluster": _TEXT},
    ),
    # Key: id. It has no view.
    "drain_locks": _schema({"id": _TEXT, "released": pa.bool_()} | _VERSION, {}),
    # Key: cluster, kind; the latest wins. `kind` is node or job. It is read through the view `unwatched`.
    "inventory": _schema(
        {"cluster": _TEXT, "kind": _TEXT, "names": pa.list_(_TEXT), "first_listed_at": pa.list_(TIME)}
        | {"listed_at": TIME},
        {},
    ),
    # Key: receiver, id. It has no view. `alert` is a JSON object.
    "deliveries": _schema({"receiver": NAME, "id": _TEXT, "state": NAME, "alert": _TEXT} | _VERSION, {}),
}
