"""The yardstick: ClickHouse loads Inspector files by itself, with no checks, matching or scoring.

python -m bench.speed.yardstick FILES_FOLDER NEW_DB_FOLDER
"""

import sys

import chdb

_TABLE = """CREATE TABLE yardstick.collectives (
    job LowCardinality(String), host LowCardinality(String), pid Int32,
    comm LowCardinality(String), comm_name LowCardinality(String), rank Int32, nranks Int32, nnodes Int32,
    op LowCardinality(String), seq Int64 CODEC(Delta, ZSTD(1)), peer Int32,
    bytes Int64 CODEC(T64, ZSTD(1)), exec_us Int64 CODEC(T64, ZSTD(1)),
    ts DateTime64(6, 'UTC') CODEC(Delta, ZSTD(1))
) ENGINE = MergeTree ORDER BY (job, host, pid, comm, op, seq)"""
# Typed fields in the order of the file, and only those that are kept, are what the engine reads fastest.
_RECORD = """
    header Tuple(id String, comm_name String, rank Int32, n_ranks Int32, nnodes Int32),
    metadata Tuple(dump_timestamp_us Int64, hostname String, pid Int32),
    coll_perf Tuple(coll String, coll_sn Int64, coll_msg_size_bytes Int64, coll_exec_time_us Int64),
    p2p_perf Tuple(p2p String, p2p_sn Int64, p2p_peer Int32, p2p_msg_size_bytes Int64, p2p_exec_time_us Int64)
"""
# Parsing on several threads finishes sooner, but costs more CPU time.
_LOAD = f"""INSERT INTO yardstick.collectives
SELECT splitByChar('/', _path)[-2], metadata.hostname, metadata.pid,
    header.id, header.comm_name, header.rank, header.n_ranks, header.nnodes,
    coll_perf.coll || p2p_perf.p2p, coll_perf.coll_sn + p2p_perf.p2p_sn, p2p_perf.p2p_peer,
    coll_perf.coll_msg_size_bytes + p2p_perf.p2p_msg_size_bytes,
    coll_perf.coll_exec_time_us + p2p_perf.p2p_exec_time_us,
    fromUnixTimestamp64Micro(metadata.dump_timestamp_us)
FROM file({{files:String}}, JSONEachRow, '{_RECORD}')
SETTINGS input_format_parallel_parsing = 0, max_threads = 1, input_format_null_as_default = 0,
    input_format_defaults_for_omitted_fields = 0"""


def load(files: str, db: str) -> int:
    with chdb.connect(f"file:{db}") as connection:
        connection.query("CREATE DATABASE yardstick")
        connection.query(_TABLE)
        connection.query(_LOAD, params={"files": f"{files}/jobs/*/*-pid*.log"})
        return int(connection.query("SELECT countIf(op != '') FROM yardstick.collectives").bytes())


if __name__ == "__main__":
    print(load(*sys.argv[1:]))
