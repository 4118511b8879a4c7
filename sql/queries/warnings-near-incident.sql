-- What NCCL and the agents reported around the onset of a job's incidents, the suspects' lines first.
-- A line without a timestamp is placed by when it was read, which helps only for a job that was followed live.
-- param job: the job
-- param incident=: one incident's id, or all if empty
-- param within_s=300: seconds before and after the onset
SELECT
    i.id AS incident,
    round(dateDiff('millisecond', i.onset_at, coalesce(e.ts, e.read_at)) / 1e3, 1) AS after_onset_s,
    e.host AS host,
    CAST(ifNull(e.host = i.host, 0) OR has(i.suspects.host, e.host) AS Bool) AS suspect,
    e.kind AS kind,
    e.message AS message
FROM (SELECT * FROM events WHERE job = {job:String} AND kind NOT IN ('version', 'transport', 'setting')) AS e
CROSS JOIN (SELECT * FROM incidents WHERE job = {job:String} AND {incident:String} IN ('', id)) AS i
WHERE abs(after_onset_s) <= {within_s:Float64}
ORDER BY incident, suspect DESC, after_onset_s, host
