-- A job's transfers beside the nccl-tests results of the same op, ranks and number of hosts, slowest first.
-- The nearest size within a factor of two is taken. Where there is none, the baseline is NULL.
-- param job: the job
WITH
    seen AS (
        SELECT
            attempt, comm, op, any(t.nranks) AS nranks, any(t.nnodes) AS nnodes, sum(t.ops) AS ops,
            quantileExactLow(t.bytes) AS bytes, quantileExactLow(0.9)(t.busbw_gbs) AS busbw_gbs
        FROM transfers AS t
        WHERE job = {job:String} AND op IN ('AllReduce', 'AllGather', 'ReduceScatter')
        GROUP BY attempt, comm, op, size_class
    ),
    tested AS (
        SELECT op, nranks, nnodes, groupArray((bytes, median_gbs)) AS curve
        FROM (
            SELECT op, nranks, toInt32(length(hosts)) AS nnodes, bytes, median(busbw_gbs) AS median_gbs
            FROM baselines
            WHERE bytes > 0 AND run_id IN (SELECT run_id FROM baseline_runs WHERE status != 'failed')
            GROUP BY op, nranks, nnodes, bytes
        )
        GROUP BY op, nranks, nnodes
    ),
    arraySort(point -> abs(log2(point.1 / bytes)), curve)[1] AS nearest
SELECT
    attempt, comm, op, nranks, nnodes, bytes, ops,
    round(seen.busbw_gbs, 2) AS busbw_gbs,
    if(abs(log2(nearest.1 / bytes)) <= 1, round(nearest.2, 2), NULL) AS baseline_gbs,
    round(busbw_gbs / nullIf(baseline_gbs, 0), 2) AS ratio
FROM seen
LEFT JOIN tested USING (op, nranks, nnodes)
ORDER BY ratio NULLS LAST, attempt, comm, op, bytes
