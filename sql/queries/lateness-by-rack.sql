-- The late-rank score by rack, or by any other label that the agents attach.
-- param job=: one job, or all if empty
-- param label=rack: the label to group by
-- param since=1970-01-01: only windows after this time, in UTC
-- param late_score=0.05: the mean score, over an attempt, from which a GPU counts as late
SELECT
    rack,
    uniqExact(host) AS hosts,
    uniqExact(host, device) AS gpus,
    uniqExactIf(host, device, gpu_score >= {late_score:Float64}) AS late_gpus,
    round(avg(gpu_score), 4) AS mean_score,
    round(max(gpu_score), 4) AS worst_score,
    argMax(host, gpu_score) AS worst_host
FROM (
    SELECT nullIf(any(labels)[{label:String}], '') AS rack, host,
        coalesce(any(gpu), toString((pid, slot))) AS device, avg(score) AS gpu_score
    FROM scores
    WHERE ({job:String} = '' OR job = {job:String})
        AND window_start >= {since:DateTime64(6, 'UTC')} AND score IS NOT NULL
    GROUP BY job, attempt, host, pid, slot
)
GROUP BY rack
ORDER BY mean_score DESC, rack
