-- One collective, rank by rank. The rank with the shortest time arrived last, and the others waited for it.
-- param job: the job
-- param comm: the communicator's id
-- param op=AllReduce: the collective
-- param seq: its sequence number
SELECT
    rank, host, pid, bytes, exec_us,
    exec_us - min(exec_us) OVER () AS wait_us,
    max(exec_us) OVER () - exec_us AS late_us,
    ts
FROM collectives
WHERE job = {job:String} AND comm = {comm:String} AND op = {op:String} AND seq = {seq:Int64}
ORDER BY exec_us, rank
