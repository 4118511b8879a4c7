-- The views are the public face of the store: each hides duplicates and shows merged attempts as one.

CREATE VIEW IF NOT EXISTS merged_attempts AS
SELECT job AS part_job, attempt AS part, merged_into FROM stored_jobs FINAL WHERE merged_into IS NOT NULL;

CREATE VIEW IF NOT EXISTS collectives AS
SELECT
    job, host, pid, comm, nranks, nnodes, rank, op, seq, bytes, exec_us, ts, node, cluster,
    JSONExtract(t.labels, 'Map(String, String)') AS labels, comm_name, peer, timing, algo, proto,
    queue_us, dump_delay_us,
    -- Inspector's own formulas. Without a duration there is no bandwidth.
    bytes / 1e3 * if(op IN ('AllGather', 'ReduceScatter'), nranks, 1) / nullIf(exec_us, 0) AS algobw_gbs,
    algobw_gbs * multiIf(
        op = 'AllReduce', 2 * (nranks - 1) / nranks,
        op IN ('AllGather', 'ReduceScatter'), (nranks - 1) / nranks,
        1
    ) AS busbw_gbs
FROM stored_collectives AS t FINAL;

CREATE VIEW IF NOT EXISTS calls AS
SELECT
    job, host, pid, path, file_id, offset, read_at, line, op, opcount, count, datatype, nranks, comm_ptr,
    sendbuff, recvbuff, node, cluster, JSONExtract(t.labels, 'Map(String, String)') AS labels, comm, rank,
    gpu, peer, bytes, ts, ordinal, device
FROM stored_calls AS t FINAL;

CREATE VIEW IF NOT EXISTS events AS
SELECT
    job, kind, message, detail, path, file_id, offset, read_at, node, cluster,
    JSONExtract(t.labels, 'Map(String, String)') AS labels, host, pid, ts
FROM stored_events AS t FINAL;

CREATE VIEW IF NOT EXISTS topology AS
SELECT
    job, host, pid, path, file_id, offset, read_at, kind, channel, rank, peer, node, cluster,
    JSONExtract(t.labels, 'Map(String, String)') AS labels, comm, transport, gdr
FROM stored_topology AS t FINAL;

CREATE VIEW IF NOT EXISTS rejects AS
SELECT
    job, reason, path, file_id, offset, read_at, node, cluster,
    JSONExtract(t.labels, 'Map(String, String)') AS labels, host, text
FROM stored_rejects AS t FINAL;

CREATE VIEW IF NOT EXISTS agents AS
SELECT
    agent, node, version, last_seen, lag_s, state, files, unreadable_files, lost_bytes, updated_at,
    cluster, JSONExtract(t.labels, 'Map(String, String)') AS labels
FROM stored_agents AS t FINAL;

CREATE VIEW IF NOT EXISTS node_health AS
SELECT
    node, device, metric, ts, cluster, JSONExtract(t.labels, 'Map(String, String)') AS labels, value, text
FROM stored_node_health AS t FINAL;

CREATE VIEW IF NOT EXISTS rank_windows AS
SELECT
    job, host, pid, window_start, window_end, comm, nranks, nnodes, rank, op, ops, bytes, exec_us,
    last_seq, exec_us_p50, exec_us_p99, coverage, node, cluster,
    JSONExtract(t.labels, 'Map(String, String)') AS labels, gpu, busbw_gbs, wait_us, late_us
FROM stored_rank_windows AS t FINAL;

CREATE VIEW IF NOT EXISTS transfers AS
SELECT
    job, ifNull(m.merged_into, t.attempt) AS attempt, op, size_class, ops, total_bytes, bytes, exec_us,
    busbw_gbs, window_start, window_end, comm, nranks, nnodes, rank, peer
FROM stored_transfers AS t FINAL
LEFT JOIN merged_attempts AS m ON m.part_job = t.job AND m.part = t.attempt;

CREATE VIEW IF NOT EXISTS scores AS
SELECT
    job, host, pid, window_start, window_end, ifNull(m.merged_into, t.attempt) AS attempt, slot, coverage,
    node, cluster, JSONExtract(t.labels, 'Map(String, String)') AS labels, gpu, score, own_us, wait_us,
    late_us
FROM stored_scores AS t FINAL
LEFT JOIN merged_attempts AS m ON m.part_job = t.job AND m.part = t.attempt;

-- Two parts of one attempt may each have reported a window before they were joined.
CREATE VIEW IF NOT EXISTS job_windows AS
SELECT
    job, ifNull(m.merged_into, t.attempt) AS attempt, toInt32(sum(t.gpus)) AS gpus, sum(t.records) AS records,
    if(count() = 1, any(t.coverage), sum(t.coverage * t.gpus) / sum(t.gpus)) AS coverage,
    window_start, window_end, max(t.step_us) AS step_us,
    if(count() = 1, any(t.own_share), sum(t.own_share * t.gpus) / sumIf(t.gpus, t.own_share IS NOT NULL))
        AS own_share,
    if(count() = 1, any(t.transfer_share), sum(t.transfer_share * t.gpus) / sumIf(t.gpus, t.transfer_share IS NOT NULL))
        AS transfer_share,
    if(count() = 1, any(t.wait_share), sum(t.wait_share * t.gpus) / sumIf(t.gpus, t.wait_share IS NOT NULL))
        AS wait_share,
    max(t.top_score) AS top_score
FROM stored_job_windows AS t FINAL
LEFT JOIN merged_attempts AS m ON m.part_job = t.job AND m.part = t.attempt
GROUP BY job, attempt, window_start, window_end;

CREATE VIEW IF NOT EXISTS members AS
SELECT
    job, host, pid, ifNull(m.merged_into, t.attempt) AS attempt, comm, rank, nranks, slot, node, cluster,
    JSONExtract(t.labels, 'Map(String, String)') AS labels, gpu, comm_name, nnodes, stage
FROM stored_members AS t FINAL
LEFT JOIN merged_attempts AS m ON m.part_job = t.job AND m.part = t.attempt;

-- An incident is silenced while a silence covers it. One that ended under a silence stays so.
CREATE VIEW IF NOT EXISTS incidents AS
WITH (
    SELECT groupArray(CAST(
        (ifNull(job, ''), ifNull(node, ''), toStartOfSecond(starts_at), ends_at),
        'Tuple(job String, node String, starts_at DateTime64(6), ends_at DateTime64(6))'
    ))
    FROM silences
) AS all_silences
SELECT
    job, ifNull(m.merged_into, t.attempt) AS attempt, id, verdict, summary, evidence, suspects, pages,
    onset_at, opened_at, updated_at, node, cluster,
    JSONExtract(t.labels, 'Map(String, String)') AS labels, host, pid, gpu, score, coverage,
    gpu_hours_lost, gpu_hours_per_hour, resolved_at, resolution,
    -- Without a single culprit, every suspect must be covered.
    CAST(arrayAll(
        names -> arrayExists(
            s -> (s.job = '' OR s.job = t.job) AND (s.node = '' OR has(names, s.node))
                AND (now64(6) < s.ends_at OR (t.resolved_at IS NOT NULL AND t.stored_at BETWEEN s.starts_at AND s.ends_at)),
            all_silences
        ),
        if(t.host IS NULL AND notEmpty(t.suspects), arrayMap(s -> [s.host, s.node], t.suspects), [[t.host, t.node]])
    ) AS Bool) AS silenced
FROM stored_incidents AS t FINAL
LEFT JOIN merged_attempts AS m ON m.part_job = t.job AND m.part = t.attempt;

CREATE VIEW IF NOT EXISTS jobs AS
SELECT
    job, attempt, gpus, nodes, verdict, updated_at, records, late_records, started_at, ended_at, coverage,
    gpu_hours_lost, step_us, cluster, JSONExtract(t.labels, 'Map(String, String)') AS labels, missing,
    merged_into
FROM stored_jobs AS t FINAL
WHERE merged_into IS NULL;

CREATE VIEW IF NOT EXISTS baselines AS
SELECT
    run_id, hosts, op, nranks, bytes, datatype, in_place, busbw_gbs, path, read_at, time_us, wrong,
    measured_at
FROM stored_baselines AS t FINAL;

CREATE VIEW IF NOT EXISTS baseline_runs AS
SELECT
    run_id, hosts, status, path, read_at, op, nranks, nccl_version, message, measured_at
FROM stored_baseline_runs AS t FINAL;
