-- The tables behind the views. A key comes from the record alone, so a row that is written again replaces
-- itself. Retention counts from stored_at, so last year's logs do not vanish as they are imported.
-- A coarse time follows the job in the large keys: a time range then reads little, while each rank's rows
-- stay together and compress. Merging a row costs more than inserting it, so the busy tables merge many
-- parts at once, and seldom.

CREATE TABLE IF NOT EXISTS stored_collectives (
    job LowCardinality(String),
    host LowCardinality(String),
    pid Int32,
    comm LowCardinality(String),
    nranks Int32,
    nnodes Int32,
    rank Int32,
    op LowCardinality(String),
    seq Int64 CODEC(Delta(8), ZSTD(1)),
    bytes Int64 CODEC(T64, ZSTD(1)),
    exec_us Int64 CODEC(T64, ZSTD(1)),
    ts DateTime64(6, 'UTC') CODEC(Delta(8), ZSTD(1)),
    node LowCardinality(Nullable(String)),
    cluster LowCardinality(Nullable(String)),
    labels LowCardinality(String),
    comm_name LowCardinality(Nullable(String)),
    peer Nullable(Int32),
    timing LowCardinality(Nullable(String)),
    algo LowCardinality(Nullable(String)),
    proto LowCardinality(Nullable(String)),
    queue_us Nullable(Int64) CODEC(T64, ZSTD(1)),
    dump_delay_us Nullable(Int64) CODEC(T64, ZSTD(1)),
    stored_at DateTime('UTC') DEFAULT now()
)
ENGINE = ReplacingMergeTree()
PARTITION BY toDate(ts)
ORDER BY (job, toStartOfMinute(ts), host, pid, comm, rank, op, seq, ts)
TTL stored_at + toIntervalDay(7)
SETTINGS {table_settings}, min_parts_to_merge_at_once = 32, merge_selector_base = 16;

CREATE TABLE IF NOT EXISTS stored_calls (
    job LowCardinality(String),
    host LowCardinality(String),
    pid Int32,
    path LowCardinality(String),
    file_id UInt64,
    offset Int64 CODEC(Delta(8), ZSTD(1)),
    read_at DateTime64(6, 'UTC'),
    line Int64 CODEC(Delta(8), ZSTD(1)),
    op LowCardinality(String),
    opcount UInt64 CODEC(Delta(8), ZSTD(1)),
    count Int64,
    datatype Int32,
    nranks Int32,
    comm_ptr UInt64,
    sendbuff UInt64,
    recvbuff UInt64,
    node LowCardinality(Nullable(String)),
    cluster LowCardinality(Nullable(String)),
    labels LowCardinality(String),
    comm LowCardinality(Nullable(String)),
    rank Nullable(Int32),
    gpu LowCardinality(Nullable(String)),
    peer Nullable(Int32),
    bytes Nullable(Int64),
    ts Nullable(DateTime64(6, 'UTC')) CODEC(Delta(8), ZSTD(1)),
    ordinal Nullable(Int64) CODEC(Delta(8), ZSTD(1)),
    device Nullable(Int32),
    stored_at DateTime('UTC') DEFAULT now()
)
ENGINE = ReplacingMergeTree()
-- Two files that open alike share an id, so the content is part of the key.
ORDER BY (job, file_id, offset, op, count, datatype, opcount)
TTL stored_at + toIntervalDay(7)
SETTINGS {table_settings}, min_parts_to_merge_at_once = 32, merge_selector_base = 16;

CREATE TABLE IF NOT EXISTS stored_events (
    job LowCardinality(String),
    kind LowCardinality(String),
    message String,
    detail String,
    path LowCardinality(String),
    file_id UInt64,
    offset Int64,
    read_at DateTime64(6, 'UTC'),
    node LowCardinality(Nullable(String)),
    cluster LowCardinality(Nullable(String)),
    labels LowCardinality(String),
    host LowCardinality(Nullable(String)),
    pid Nullable(Int32),
    ts Nullable(DateTime64(6, 'UTC')),
    stored_at DateTime('UTC') DEFAULT now()
)
ENGINE = ReplacingMergeTree()
ORDER BY (job, file_id, offset, kind, cityHash64(message))
TTL stored_at + toIntervalDay(180)
SETTINGS {table_settings};

CREATE TABLE IF NOT EXISTS stored_topology (
    job LowCardinality(String),
    host LowCardinality(String),
    pid Int32,
    path LowCardinality(String),
    file_id UInt64,
    offset Int64,
    read_at DateTime64(6, 'UTC'),
    kind LowCardinality(String),
    channel Int32,
    rank Int32,
    peer Int32,
    node LowCardinality(Nullable(String)),
    cluster LowCardinality(Nullable(String)),
    labels LowCardinality(String),
    comm LowCardinality(Nullable(String)),
    transport LowCardinality(Nullable(String)),
    gdr Nullable(Bool),
    stored_at DateTime('UTC') DEFAULT now()
)
ENGINE = ReplacingMergeTree()
ORDER BY (job, file_id, offset, kind, channel, rank, peer)
TTL stored_at + toIntervalDay(180)
SETTINGS {table_settings};

CREATE TABLE IF NOT EXISTS stored_rejects (
    job LowCardinality(String),
    reason String,
    path LowCardinality(String),
    file_id UInt64,
    offset Int64,
    read_at DateTime64(6, 'UTC'),
    node LowCardinality(Nullable(String)),
    cluster LowCardinality(Nullable(String)),
    labels LowCardinality(String),
    host LowCardinality(Nullable(String)),
    text Nullable(String),
    stored_at DateTime('UTC') DEFAULT now()
)
ENGINE = ReplacingMergeTree()
ORDER BY (job, file_id, offset)
TTL stored_at + toIntervalDay(7)
SETTINGS {table_settings};

CREATE TABLE IF NOT EXISTS stored_agents (
    agent String,
    node LowCardinality(String),
    version LowCardinality(String),
    last_seen DateTime64(6, 'UTC'),
    lag_s Float64,
    state LowCardinality(String),
    files Int64,
    unreadable_files Int64,
    lost_bytes Int64,
    updated_at DateTime64(6, 'UTC'),
    cluster LowCardinality(Nullable(String)),
    labels LowCardinality(String),
    stored_at DateTime('UTC') DEFAULT now()
)
ENGINE = ReplacingMergeTree(updated_at)
ORDER BY (agent)
TTL stored_at + toIntervalDay(7)
SETTINGS {table_settings};

CREATE TABLE IF NOT EXISTS stored_node_health (
    node LowCardinality(String),
    device LowCardinality(String),
    metric LowCardinality(String),
    ts DateTime64(6, 'UTC') CODEC(Delta(8), ZSTD(1)),
    cluster LowCardinality(Nullable(String)),
    labels LowCardinality(String),
    value Nullable(Float64),
    text Nullable(String),
    stored_at DateTime('UTC') DEFAULT now()
)
ENGINE = ReplacingMergeTree()
ORDER BY (node, toDate(ts), device, metric, ts)
TTL stored_at + toIntervalDay(180)
SETTINGS {table_settings}, min_parts_to_merge_at_once = 12;

CREATE TABLE IF NOT EXISTS stored_rank_windows (
    job LowCardinality(String),
    host LowCardinality(String),
    pid Int32,
    window_start DateTime64(6, 'UTC') CODEC(Delta(8), ZSTD(1)),
    window_end DateTime64(6, 'UTC') CODEC(Delta(8), ZSTD(1)),
    comm LowCardinality(String),
    nranks Int32,
    nnodes Int32,
    rank Int32,
    op LowCardinality(String),
    ops Int64 CODEC(T64, ZSTD(1)),
    bytes Int64 CODEC(T64, ZSTD(1)),
    exec_us Int64 CODEC(T64, ZSTD(1)),
    last_seq Int64 CODEC(Delta(8), ZSTD(1)),
    exec_us_p50 Int64 CODEC(T64, ZSTD(1)),
    exec_us_p99 Int64 CODEC(T64, ZSTD(1)),
    coverage Float64,
    version Int64 CODEC(T64, ZSTD(1)),
    node LowCardinality(Nullable(String)),
    cluster LowCardinality(Nullable(String)),
    labels LowCardinality(String),
    gpu LowCardinality(Nullable(String)),
    busbw_gbs Nullable(Float64),
    wait_us Nullable(Int64) CODEC(T64, ZSTD(1)),
    late_us Nullable(Int64) CODEC(T64, ZSTD(1)),
    stored_at DateTime('UTC') DEFAULT now()
)
ENGINE = ReplacingMergeTree(version)
PARTITION BY toYYYYMM(window_start)
ORDER BY (job, toStartOfTenMinutes(window_start), host, pid, comm, rank, op, window_start)
TTL stored_at + toIntervalDay(180)
SETTINGS {table_settings}, min_parts_to_merge_at_once = 12;

CREATE TABLE IF NOT EXISTS stored_transfers (
    job LowCardinality(String),
    attempt LowCardinality(String),
    op LowCardinality(String),
    size_class Int32,
    ops Int64 CODEC(T64, ZSTD(1)),
    total_bytes Int64 CODEC(T64, ZSTD(1)),
    bytes Int64 CODEC(T64, ZSTD(1)),
    exec_us Int64 CODEC(T64, ZSTD(1)),
    busbw_gbs Float64,
    window_start DateTime64(6, 'UTC') CODEC(Delta(8), ZSTD(1)),
    window_end DateTime64(6, 'UTC') CODEC(Delta(8), ZSTD(1)),
    comm LowCardinality(String),
    nranks Int32,
    nnodes Int32,
    version Int64 CODEC(T64, ZSTD(1)),
    rank Nullable(Int32),
    peer Nullable(Int32),
    stored_at DateTime('UTC') DEFAULT now()
)
ENGINE = ReplacingMergeTree(version)
PARTITION BY toYYYYMM(window_start)
ORDER BY (job, toStartOfTenMinutes(window_start), comm, op, size_class, rank, peer, window_start)
TTL stored_at + toIntervalDay(180)
SETTINGS {table_settings}, min_parts_to_merge_at_once = 12, allow_nullable_key = 1;

CREATE TABLE IF NOT EXISTS stored_scores (
    job LowCardinality(String),
    host LowCardinality(String),
    pid Int32,
    window_start DateTime64(6, 'UTC') CODEC(Delta(8), ZSTD(1)),
    window_end DateTime64(6, 'UTC') CODEC(Delta(8), ZSTD(1)),
    attempt LowCardinality(String),
    slot Int32,
    coverage Float64,
    version Int64 CODEC(T64, ZSTD(1)),
    node LowCardinality(Nullable(String)),
    cluster LowCardinality(Nullable(String)),
    labels LowCardinality(String),
    gpu LowCardinality(Nullable(String)),
    score Nullable(Float64),
    own_us Nullable(Int64) CODEC(T64, ZSTD(1)),
    wait_us Nullable(Int64) CODEC(T64, ZSTD(1)),
    late_us Nullable(Int64) CODEC(T64, ZSTD(1)),
    stored_at DateTime('UTC') DEFAULT now()
)
ENGINE = ReplacingMergeTree(version)
PARTITION BY toYYYYMM(window_start)
ORDER BY (job, toStartOfTenMinutes(window_start), host, pid, slot, window_start)
TTL stored_at + toIntervalDay(180)
SETTINGS {table_settings}, min_parts_to_merge_at_once = 12;

CREATE TABLE IF NOT EXISTS stored_job_windows (
    job LowCardinality(String),
    attempt LowCardinality(String),
    gpus Int32,
    records Int64,
    coverage Float64,
    window_start DateTime64(6, 'UTC') CODEC(Delta(8), ZSTD(1)),
    window_end DateTime64(6, 'UTC') CODEC(Delta(8), ZSTD(1)),
    version Int64,
    step_us Nullable(Int64),
    own_share Nullable(Float64),
    transfer_share Nullable(Float64),
    wait_share Nullable(Float64),
    top_score Nullable(Float64),
    stored_at DateTime('UTC') DEFAULT now()
)
ENGINE = ReplacingMergeTree(version)
ORDER BY (job, window_start, attempt)
TTL stored_at + toIntervalDay(180)
SETTINGS {table_settings}, min_parts_to_merge_at_once = 12;

CREATE TABLE IF NOT EXISTS stored_members (
    job LowCardinality(String),
    host LowCardinality(String),
    pid Int32,
    attempt LowCardinality(String),
    comm LowCardinality(String),
    rank Int32,
    nranks Int32,
    slot Int32,
    version Int64,
    node LowCardinality(Nullable(String)),
    cluster LowCardinality(Nullable(String)),
    labels LowCardinality(String),
    gpu LowCardinality(Nullable(String)),
    comm_name LowCardinality(Nullable(String)),
    nnodes Nullable(Int32),
    stage Nullable(Int32),
    stored_at DateTime('UTC') DEFAULT now()
)
ENGINE = ReplacingMergeTree(version)
ORDER BY (job, comm, rank, host, pid)
TTL stored_at + toIntervalDay(180)
SETTINGS {table_settings};

CREATE TABLE IF NOT EXISTS stored_incidents (
    job LowCardinality(String),
    attempt LowCardinality(String),
    id String,
    verdict LowCardinality(String),
    summary String,
    evidence String,
    suspects Array(Tuple(
        host String, node Nullable(String), pid Nullable(Int32), gpu Nullable(String), score Nullable(Float64)
    )),
    pages Bool,
    onset_at DateTime64(6, 'UTC'),
    opened_at DateTime64(6, 'UTC'),
    updated_at DateTime64(6, 'UTC'),
    version Int64,
    node LowCardinality(Nullable(String)),
    cluster LowCardinality(Nullable(String)),
    labels LowCardinality(String),
    host LowCardinality(Nullable(String)),
    pid Nullable(Int32),
    gpu LowCardinality(Nullable(String)),
    score Nullable(Float64),
    coverage Nullable(Float64),
    gpu_hours_lost Nullable(Float64),
    gpu_hours_per_hour Nullable(Float64),
    resolved_at Nullable(DateTime64(6, 'UTC')),
    resolution LowCardinality(Nullable(String)),
    stored_at DateTime('UTC') DEFAULT now()
)
ENGINE = ReplacingMergeTree(version)
ORDER BY (job, id)
SETTINGS {table_settings};

CREATE TABLE IF NOT EXISTS stored_jobs (
    job LowCardinality(String),
    attempt LowCardinality(String),
    gpus Int32,
    nodes Int32,
    verdict LowCardinality(String),
    updated_at DateTime64(6, 'UTC'),
    records Int64,
    late_records Int64,
    version Int64,
    started_at Nullable(DateTime64(6, 'UTC')),
    ended_at Nullable(DateTime64(6, 'UTC')),
    coverage Nullable(Float64),
    gpu_hours_lost Nullable(Float64),
    step_us Nullable(Int64),
    cluster LowCardinality(Nullable(String)),
    labels LowCardinality(String),
    missing Nullable(String),
    merged_into LowCardinality(Nullable(String)),
    stored_at DateTime('UTC') DEFAULT now()
)
ENGINE = ReplacingMergeTree(version)
ORDER BY (job, attempt)
SETTINGS {table_settings};

CREATE TABLE IF NOT EXISTS stored_baselines (
    run_id String,
    hosts Array(String),
    op LowCardinality(String),
    nranks Int32,
    bytes Int64,
    datatype LowCardinality(String),
    in_place Bool,
    busbw_gbs Float64,
    path String,
    read_at DateTime64(6, 'UTC'),
    time_us Nullable(Float64),
    wrong Nullable(Int64),
    measured_at Nullable(DateTime64(6, 'UTC')),
    stored_at DateTime('UTC') DEFAULT now()
)
ENGINE = ReplacingMergeTree()
ORDER BY (run_id, op, bytes, datatype, in_place)
SETTINGS {table_settings};

CREATE TABLE IF NOT EXISTS stored_baseline_runs (
    run_id String,
    hosts Array(String),
    status LowCardinality(String),
    path String,
    read_at DateTime64(6, 'UTC'),
    op LowCardinality(Nullable(String)),
    nranks Nullable(Int32),
    nccl_version Nullable(String),
    message Nullable(String),
    measured_at Nullable(DateTime64(6, 'UTC')),
    stored_at DateTime('UTC') DEFAULT now()
)
ENGINE = ReplacingMergeTree()
ORDER BY (run_id)
SETTINGS {table_settings};
