"""The messages of PyTorch and of launchers that are understood. Nothing else in a line leaves the node.

Each wording is a pattern, followed by optional ones that are searched for in the rest of the line. What they
match is shipped, joined by spaces, and the same patterns read it again in the workers.
"""

import builtins

_N = rb"\d{1,9}+"
_COUNTER = rb"-?\d{1,20}+"
_HOST = rb"[\w.-]{1,255}+"
_PEER = rb"[\w.:%-]{1,255}+<\d{1,5}+>"
_RANKS = rb"\[(?P<ranks>%s(?:, %s){0,16383}+)\]" % (_N, _N)
_WORK = (
    rb"WorkNCCL\((?:SeqNum=(?P<seq>\d{1,20}+), )?+(?:OpType=(?P<op>[A-Z_]{1,64}+), )?+"
    rb"(?:NumelIn=(?P<elements>\d{1,20}+), )?+(?:NumelOut=\d{1,20}+, )?+"
    rb"(?:Timeout\(ms\)=(?P<timeout_ms>\d{1,20}+)\))?+"
)
_COUNTERS = (
    rb"[Ll]ast enqueued (?:NCCL )?work: (?P<last_enqueued>%s),"
    rb" last completed (?:NCCL )?work: (?P<last_completed>%s)" % (_COUNTER, _COUNTER)
)
_FINGERPRINT = (
    rb"Rank (?P<rank@>%s) is running collective: CollectiveFingerPrint\("
    rb"(?:SequenceNumber=(?P<seq@>\d{1,20}+))?+"
    rb"(?:, )?+OpType=(?P<op@>[A-Z_]{1,64}+)(?:, TensorShape=(?P<shape@>\[[\d, ]{0,200}+\]))?+"
    rb"(?:, TensorDtypes=(?P<dtype@>(?:B?Float\w{0,12}+|Double|Half|Long|Int|Short|Char|Byte|Bool)\b))?+" % _N
)
# The reasons that strerror gives for a broken connection.
SOCKET_ERRORS = (
    rb"Connection (?:reset by peer|refused|timed out)|Broken pipe|No route to host|Network is unreachable"
    rb"|Software caused connection abort"
)
GPU_HARDWARE_ERRORS = (
    rb"uncorrectable (?:ECC error encountered|NVLink error detected during the execution)"
    rb"|Invalid access of peer GPU memory over nvlink or a hardware error"
    rb"|[Cc]ontained (?:ECC )?error|GPU (?:is lost|has fallen off the bus)"
)
_CUDA_ERRORS = GPU_HARDWARE_ERRORS + (
    rb"|out of memory|an illegal (?:memory access|instruction) was encountered|device-side assert triggered"
    rb"|unspecified launch failure|misaligned address"
    rb"|invalid (?:device ordinal|argument|configuration argument)"
    rb"|the launch timed out and was terminated|unknown error|initialization error|system not yet initialized"
    rb"|CUDA-capable device\(s\) is/are busy or unavailable|no kernel image is available"
    rb"|driver shutting down"
    rb"|CUBLAS_STATUS_[A-Z_]{1,32}+"
)


def _beginnings(words: bytes) -> bytes:
    """A pattern for the first word and any more of them."""
    return b"|".join(words[:end] for end in range(words.index(b" "), len(words)))


# What may stand before a message, in this order. PyTorch's `[rankN]:` is the rank in the whole job.
LEADS = {
    "rank": rb"\[rank(?P<global_rank>%s)\]:(?P<uncaught> )?+(?!\[rank\d)" % _N,
    "stamp": (
        rb"\[[EWIF](?:(?P<time>\d{3,4} \d\d:\d\d:\d\d\.\d{1,9}+))? ProcessGroupNCCL\.cpp:\d{1,6}+\] "
        rb"|\b[EWIF](?P<glog_time>\d{4} \d\d:\d\d:\d\d\.\d{1,9}+) "
        rb"|\[(?P<full_time>\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d)(?:[.,]\d{1,9}+)?\] "
    ),
    "group": (
        rb"\[(?:PG (?:ID )?(?P<group>%s)(?: PG GUID (?P<guid>[0-9a-f]{1,64}+))?" % _N
        + rb" ?(?:\((?P<group_name>[^()\[\]]{0,256}+)\))? ?)?Rank (?P<group_rank>%s)\] ++" % _N
    ),
    "fatal": (
        rb"(?P<fatal>(?:(?:Process group|NCCL) watchdog thread )?terminated with exception: "
        rb"|what\(\): ++)"
    ),
}

WORDINGS: dict[str, tuple[bytes, ...]] = {
    # PyTorch's watchdog.
    "timeout": (
        rb"(?:Watchdog c|C)aught collective operation timeout(?:: %s)?+" % _WORK
        + rb"(?: ran for (?P<ran_ms>\d{1,20}+) milliseconds before timing out\.?)?+",
    ),
    # A terminal has wrapped the line within these words.
    "wrapped_timeout": (
        rb"(?<=\d\] )(?:%s)$" % _beginnings(b"Watchdog caught collective operation timeout"),
    ),
    "blocking_wait": (rb"Work %s timed out in blocking wait" % _WORK,),
    "status": (
        rb"(?:failure detected by watchdog at work sequence id|(?P<timed_out>Timeout) at NCCL work"
        rb"|Exception \(either an error or timeout\) detected by watchdog at work): (?P<seq>%s)"
        % _COUNTER
        + rb"(?: PG status:|,)(?: %s)?+" % _COUNTERS,
    ),
    "dump_signal": (
        rb"Received a (?:dump signal|timeout signal|global timeout|global dump signal)"
        rb"(?: due to a collective timeout)? from ++"
        rb"(?:rank (?P<from_rank>-?%s)|(?P<local>this local rank)|another rank)" % _N,
        # Without its full stop, the last number may have been cut short.
        _COUNTERS + rb"\.",
    ),
    "watchdog_stuck": (
        rb"ProcessGroupNCCL's watchdog got stuck for (?P<stuck_s>%s) ?seconds|Heartbeat monitor timed out!"
        % _N,
    ),
    "not_joined": (
        _RANKS + rb" finished collective #\d{1,20}+, but didn't join collective #(?P<seq>\d{1,20}+)",
    ),
    "not_finished": (_RANKS + rb" joined but didn't finish collective #(?P<seq>\d{1,20}+)",),
    "never_joined": (rb"ranks %s are the lagging ranks that caused this timeout" % _RANKS,),
    "barrier": (rb"Ranks? (?P<ranks>%s(?:, %s){0,16383}+) failed to pass monitoredBarrier" % (_N, _N),),
    "mismatch": (
        rb"Detected mismatch between collectives on ranks\. " + _FINGERPRINT.replace(b"@", b""),
        rb"but " + _FINGERPRINT.replace(b"@", b"_b"),
    ),
    # Errors that a process raises.
    "gloo_timeout": (rb"Timed out waiting (?P<ran_ms>\d{1,20}+)ms for (?:send|recv) operation to complete",),
    "collective_error": (
        rb"\bnccl(?:Remote|System|Internal|UnhandledCuda)Error: |\bncclInvalid(?:Usage|Argument): "
        rb"|\bDist(?:Backend|Network|Store)Error\b|NCCL communicator was aborted|NCCL [Ee]rror(?: in| \d)?:"
        rb"|raised the following async exception|gloo/transport/|monitoredBarrier",
    ),
    "gpu_memory": (rb"(?:CUDA|HIP) out of memory\.", rb"Tried to allocate [\d.]{1,12}+ [KMGT]iB"),
    "cuda_error": (rb"(?:CUDA|HIP) error: (?P<error>%s)?+" % _CUDA_ERRORS,),
    # PyTorch quotes NCCL's last warning, without NCCL's prefix.
    "quoted_warning": (
        rb"(?:Call to (?:recv from|send to)|[Cc]onnect to) %s (?:failed :|returned)(?: (?:%s))?+"
        % (_PEER, SOCKET_ERRORS)
        + rb"|Connection closed by remote peer %s" % _PEER
        + rb"|Got completion from peer %s with (?:error |status=(?:IBV_[A-Z_]{1,40}+\()?+)\d{1,9}+" % _PEER
        + rb"|Cuda failure (?:\d{1,9}+ )?'(?:%s)'" % _CUDA_ERRORS
        + rb"|Duplicate GPU detected : rank %s and rank %s both on CUDA device [0-9a-f]{1,12}+" % (_N, _N),
    ),
    # Launchers.
    "torchrun_failed": (
        rb"failed \(exitcode: (?P<exit_code>-?%s)\) local_rank: (?P<local_rank>%s) \(pid: (?P<pid>%s)\)"
        % (_N, _N, _N),
    ),
    "torchrun_stops": (rb"Sending process (?P<pid>%s) closing signal SIG[A-Z]{3,4}+" % _N,),
    "torchrun_signalled": (rb"Received (?:Signals\.SIG[A-Z]{3,4}+|\d\d?) death signal",),
    # The lines of one entry in torchrun's table of failures, which the node has joined.
    "torchrun_entry": (
        rb"(?:(?P<root>Root Cause)|Failure):(?: time : (?P<full_time>\d{4}-\d\d-\d\d_\d\d:\d\d:\d\d))?+"
        rb"(?: host : (?P<host>%s))?+ rank : (?P<global_rank>%s) \(local_rank: (?P<local_rank>%s)\)"
        rb" exitcode : (?P<exit_code>-?%s) \(pid: (?P<pid>%s)\)" % (_HOST, _N, _N, _N, _N),
    ),
    "spawn": (
        rb"\b[Pp]rocess (?P<local_rank>%s) terminated with " % _N
        + rb"(?:the following error|signal (?P<signal_name>SIG[A-Z]{2,6}+)|exit code (?P<exit_code>%s))" % _N,
    ),
    "deepspeed": (rb"\] exits with return code = (?P<exit_code>-?%s)" % _N,),
    "mpirun": (
        rb"noticed that process rank (?P<global_rank>%s) with PID (?P<pid>%s) on node (?P<host>%s)"
        % (_N, _N, _HOST)
        + rb"(?: exited on signal (?P<signal>\d\d?))?+",
    ),
    "srun": (
        rb"srun: error: (?P<host>%s): tasks? (?P<tasks>[\d,-]{1,200}+): " % _HOST
        + rb"(?:Exited with exit code (?P<exit_code>%s)" % _N
        + rb"|(?P<ending>Out Of Memory|Killed|Terminated|Aborted|Segmentation fault|Bus error"
        rb"|Illegal instruction|Floating point exception|Interrupt|Hangup))",
    ),
    "node_failure": (rb"srun: error: Node failure on (?P<host>%s)(?![^\s])" % _HOST,),
    "slurm_oom": (rb"error: Detected %s oom[-_]kill event" % _N,),
    "slurm_cancel": (
        rb"\*\*\* (?:JOB|STEP) [\d._+]{1,40}+(?:batch)? ON %s CANCELLED AT "
        % _HOST
        + rb"(?P<full_time>\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)"
        rb"(?: DUE TO (?P<reason>TIME LIMIT|PREEMPTION|NODE FAILURE|JOB REQUEUE))?+",
    ),
    # srun learns of a cancellation first. The ranks' errors can come between this line and slurmstepd's.
    "srun_cancel": (rb"srun: Job step aborted",),
    # NCCL's own checks, from 2.31. Their prefix differs from that of its other lines.
    "slow_in_check": (
        rb"NCCL DIAG \[INFO\] net bw: [\w-]{1,32}+ rank (?P<rank>%s) \((?P<host>%s)\): " % (_N, _HOST)
        + rb"(?P<gbit_s>\d{1,9}+\.\d) Gbit/s, >30% off median (?P<median_gbit_s>\d{1,9}+\.\d) Gbit/s",
    ),
    "failed_check": (
        rb"NCCL DIAG (?:\[[A-Z]{1,8}+\] )?p2p: only \d{1,9}+/\d{1,9}+"
        rb" GPU-to-GPU peer accesses passed verification",
    ),
}

# The last line of a traceback, as PyTorch prefixes an uncaught one. It counts if no wording above fits.
EXCEPTION = rb"\[rank\d{1,9}+\]: (?P<path>(?:\w++\.)*+)(?P<type>\w*(?:Error|Exception)|StopIteration)(?::|$)"
# Any other name is the application's own, and is shipped as "Exception".
KNOWN_EXCEPTIONS = frozenset(
    name.encode()
    for name in (*dir(builtins), "OutOfMemoryError", "AcceleratorError")
    if name.endswith(("Error", "StopIteration"))
)

# A line with none of these holds none of the wordings. Every line of a job's output is searched for each of
# them, so they are few, and rare in the output of a healthy job.
MARKERS = (
    *(b"Error", b"Exception", b" error: ", b"atchdog", b"NCCL work", b"timed out", b"collective", b"DIAG"),
    *(
        b"exitcode",
        b"      : ",
        b"Root Cause",
        b" signal",
        b"terminated with",
        b"return code",
        b"noticed that",
    ),
    *(b" peer ", b" failed :", b"> returned", b"Cuda failure", b"Duplicate GPU", b"step aborted"),
    b"StopIteration",
)
