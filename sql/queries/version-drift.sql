-- Where nodes differ in their latest version of NCCL, the GPU driver or NIC firmware. Empty if none do.
-- param job=: only the nodes of this job and the NCCL that it used, or the whole fleet if empty
WITH
    nccl AS (
        SELECT coalesce(node, host, '') AS machine,
            argMax(JSONExtractString(detail, 'version'), coalesce(ts, read_at)) AS version
        FROM events
        WHERE kind = 'version' AND {job:String} IN ('', job)
        GROUP BY machine
    ),
    of_job AS (
        SELECT machine FROM nccl
        UNION ALL
        SELECT coalesce(node, host) FROM members WHERE job = {job:String}
    )
SELECT part, version, nodes, some_nodes
FROM (
    SELECT
        part, version, uniqExact(machine) AS nodes,
        arraySlice(arraySort(groupUniqArray(machine)), 1, 8) AS some_nodes,
        count() OVER (PARTITION BY part) AS versions
    FROM (
        SELECT 'nccl' AS part, machine, version FROM nccl
        UNION ALL
        SELECT metric AS part, node AS machine, argMax(ifNull(text, ''), ts) AS version
        FROM node_health
        WHERE metric IN ('driver', 'firmware') AND ({job:String} = '' OR node IN of_job)
        GROUP BY metric, node, device
    )
    GROUP BY part, version
)
WHERE versions > 1
ORDER BY part, nodes DESC, version
