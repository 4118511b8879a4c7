"""The node to log in to and the commands to type."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

from laterank.analysis.baselines.plan import FOLDER, Launch, Launcher, plan_pairs
from laterank.analysis.diagnosis.case import Case
from laterank.analysis.diagnosis.hang_advice import first_node, hang_steps
from laterank.analysis.diagnosis.result import NextStep
from laterank.model.blind_spots import BEYOND_SETTINGS
from laterank.model.wording import shell, ssh

_MAX_TEST_LINES = 3
# Each of this many late nodes gets its own command.
_MAX_CULPRITS = 4
# Stands for a host outside the job, which only the reader can name.
_SPARE = "SPARE"
_UNTIMED = (
    "SELECT host, pid, timing, count(), countIf(exec_us = 0) AS untimed FROM collectives "
    "WHERE job = {job:String} GROUP BY ALL ORDER BY untimed DESC LIMIT 20"
)


def _step(purpose: str, *commands: str) -> NextStep:
    return NextStep(purpose=purpose, commands=list(commands))


def _host_or_fabric_pairs(suspects: list[str], others: list[str]) -> list[tuple[str, str]]:
    """Pairs that have no host in common, so that only the fabric can slow them all."""
    pairs = plan_pairs(suspects, others)
    in_all = set(suspects + others).intersection(*pairs)
    rest = [node for node in suspects + others if node not in in_all]
    return pairs + list(pairwise(rest[:2])) if in_all else pairs


class Advisor:
    def __init__(self, case: Case, launcher: Launcher, store_flags: Sequence[str]) -> None:
        self._case, self._launcher, self._store_flags = case, launcher, store_flags
        self._nodes = case.facts.nodes
        self._suspects = list(
            dict.fromkeys(node for each in case.cause.suspects if (node := each.node or each.host))
        )
        events = case.facts.on_sockets or case.facts.without_gpudirect
        self._misconfigured = next((node for event in events if (node := event.node or event.host)), None)
        self.node = self._first_node()

    def _first_node(self) -> str | None:
        """None if no node stands out, since the first of thirty equal suspects is most likely healthy."""
        case = self._case
        if case.cause.has_stopped:
            return first_node(case.cause)
        if case.hint:
            return case.facts.node(case.hint.host)
        if case.cause.finding == "uneven_workload":
            return self._misconfigured
        if self._suspects and (not case.cause.is_network or len(self._suspects) <= 2):
            return self._suspects[0]
        if self._misconfigured or case.cause.finding in ("none", "unknown"):
            return self._misconfigured
        return next((each.device.node for each in case.health_findings if not each.shared), None)

    def steps(self) -> list[NextStep]:
        case, finding = self._case, self._case.cause.finding
        if case.cause.has_stopped:
            return list(hang_steps(case.cause, is_running=not case.attempt.ended_at))
        found = [*self._on_node(), *self._settings()]
        if case.cause.is_network:
            found += self._tests()
        elif finding in ("slow_gpu", "late_cpu") and self.node:
            nodes = self._suspects[:_MAX_CULPRITS] or [self.node]
            histories = [self._laterank("diagnose", f"--host={node}") for node in nodes]
            found.append(_step("See whether it was late in other jobs", *histories))
        elif finding == "uneven_workload":
            found.append(_step("See which ranks wait, and when", self._on_job("report", "--out=report")))
        elif finding == "unknown":
            found.append(self._for_more_data())
        elif finding == "none" and not case.ratings and len(self._nodes) > 1:
            # The data-parallel groups of a job often have one GPU on each host, and so one NIC.
            crossing = [each for each in case.facts.transfers if each.nnodes > 1]
            if heaviest := max(crossing, key=lambda each: each.ops * each.exec_us, default=None):
                launch = Launch(self._launcher, heaviest.op, max(heaviest.nranks // heaviest.nnodes, 1))
                test = launch.line(self._nodes[:2], "burn-in.log")
                add = self._laterank("baseline", "add", "burn-in.log")
                found.append(_step("Record a baseline on idle hosts", test, add))
        return found

    def _laterank(self, *words: str) -> str:
        return shell("laterank", *words, *self._store_flags)

    def _on_job(self, command: str, flag: str) -> str:
        job = self._case.attempt.job
        return shell("laterank", command, *self._store_flags, flag, *["--"] * job.startswith("-"), job)

    def _for_more_data(self) -> NextStep:
        case = self._case
        for event in case.facts.unbelieved:
            if event.detail["cause"] in ("time", "ahead"):
                return _step("Read its clock", ssh(event.node or event.host or "", "timedatectl"))
            if event.detail["cause"] == "too_short":
                purpose = "See which GPUs the plugin could not time, and by which method"
                return _step(purpose, self._laterank("sql", _UNTIMED, f"--param=job={case.attempt.job}"))
        blind_spots = set(case.attempt.blind_spots)
        if case.attempt.step_us and case.attempt.gpus > 1 and blind_spots <= BEYOND_SETTINGS:
            compare = self._on_job("diagnose", "--against=GOOD_JOB")
            return _step("Compare it with a good run of the same work", compare)
        return _step("Print the settings for the job's next start", "laterank env")

    def _on_node(self) -> Iterator[NextStep]:
        case, finding = self._case, self._case.cause.finding
        # If all hosts are equally slow or stuck, any of them will do.
        any_node = self._nodes[:1] if finding in ("slow_fabric", "all_gpus_slower") else []
        if not (node := self.node or next(iter(any_node), None)):
            return
        where = "" if self.node else " on any host"
        suspect = next(iter(case.cause.suspects), None)
        pid = case.hint.pid if case.hint else suspect and suspect.pid
        # A pid is of no use once the job has ended, or if it belongs to a container's namespace.
        live = pid and not case.attempt.ended_at and (not suspect or suspect.host == node)
        stack = [ssh(node, "py-spy", "dump", "--pid", str(pid))] if live else []
        if finding in ("slow_gpu", "all_gpus_slower"):
            nodes = self._suspects[:_MAX_CULPRITS] if finding == "slow_gpu" else []
            queries = [self._gpu_query(each) for each in nodes or [node]]
            purpose = f"Read the clocks, throttle reasons, temperature, power cap and ECC errors{where}"
            yield _step(purpose, *queries)
        elif finding == "late_cpu" or case.hint:
            tops = [ssh(each, "top", "-b", "-n", "1") for each in self._suspects[:_MAX_CULPRITS] or [node]]
            yield _step("See what keeps the CPU busy", *tops, *stack)
        elif case.cause.within_hosts:
            links = [ssh(node, "nvidia-smi", "nvlink", flag) for flag in ("--status", "--errorcounters")]
            yield _step("Read the speed and errors of its NVLinks", *links)
        elif case.cause.is_network:
            devices = [each.device for each in case.health_findings]
            port = next((d.name.split(":") for d in devices if d.node == node and d.side == "nic"), [])
            counters = ssh(node, "rdma", "statistic", "show", *(["link", "/".join(port)] if port else []))
            yield _step(f"Read the link's rate and counters{where}", ssh(node, "ibstat", *port), counters)

    def _gpu_query(self, node: str) -> str:
        """Asks about every GPU of the node, unless exactly one is suspected."""
        gpus = [each.gpu for each in self._case.cause.suspects if (each.node or each.host) == node]
        only = ["-i", gpus[0]] if len(gpus) == 1 and gpus[0] else []
        return ssh(node, "nvidia-smi", "-q", *only, "-d", "CLOCK,PERFORMANCE,TEMPERATURE,POWER,ECC")

    def _settings(self) -> Iterator[NextStep]:
        if not (node := self._misconfigured):
            return
        if self._case.facts.on_sockets:
            purpose = "Check that the job can reach RDMA devices there, and that NCCL_IB_DISABLE is not 1"
            yield _step(purpose, ssh(node, "ibv_devinfo"))
            return
        purpose = "Check for GPUDirect's kernel module, and that each GPU is near a NIC (NCCL_NET_GDR_LEVEL)"
        module = ssh(node, "grep", "peermem", "/proc/modules")
        yield _step(purpose, module, ssh(node, "nvidia-smi", "topo", "-m"))

    def _launch(self) -> tuple[Launch, bool]:
        """A test of the same shape as the pairwise baselines, and whether any such baseline exists."""
        tests = Counter((run.op, run.nranks) for run in self._case.own_runs if len(run.hosts) == 2)
        per_host = max(Counter(gpu.host for gpu in self._case.facts.gpus).values(), default=8)
        # A test on fewer GPUs than the job's may miss the NIC at fault.
        op = next((op for (op, nranks), _ in tests.most_common() if nranks == 2 * per_host), None)
        return Launch(self._launcher, op or "AllReduce", per_host), op is not None

    def _tests(self) -> Iterator[NextStep]:
        (launch, has_baseline), check = self._launch(), self._laterank("baseline", "check", FOLDER)
        healthy = [node for node in self._nodes if node not in self._suspects]
        if self._case.cause.within_hosts:
            nodes = self._suspects[:2] + healthy[:2]
            tests = [launch.line([node], f"{FOLDER}/{index}.log") for index, node in enumerate(nodes)]
            yield _step("Once the hosts are idle, test each alone", f"mkdir -p {FOLDER}", *tests, check)
            return
        suspects = self._suspects
        if shared := self._case.cause.hosts_like_fabric:
            suspects = sorted({self._case.facts.node(host) for host in shared})
            healthy = [node for node in self._nodes if node not in suspects]
            # Two hosts make one pair, which is slow whichever is at fault.
            spare = [_SPARE] if len(suspects + healthy) < 3 else []
            pairs = _host_or_fabric_pairs(suspects, healthy + spare)
            borrow = f" (with any other host as {_SPARE})" if spare else ""
            purpose = f"Once the hosts are idle, test pairs{borrow}. If all are slow, it is the fabric"
            if len(pairs) > _MAX_TEST_LINES:
                first = launch.pair_lines([pairs[0], pairs[-1]])
                quick = "Once the hosts are idle, test two pairs. If both are slow, it is the fabric"
                yield _step(quick, *first, check)
        elif self._case.cause.finding == "slow_fabric":
            # Disjoint pairs: a bad host can slow only one of them.
            disjoint = list(zip(self._nodes[:2], self._nodes[:1:-1], strict=False))
            pairs = disjoint or plan_pairs(self._nodes, [])
            purpose = "Once the hosts are idle, reproduce it small. If all is slow, the job is innocent"
        else:
            pairs = plan_pairs(self._suspects, healthy)
            # Without a baseline, two tests that are both slow have nothing to be slower than.
            pairs += list(pairwise(healthy[:2])) if len(pairs) <= 2 and not has_baseline else []
            purpose = "Once the hosts are idle, tell a bad host from a bad pair"
        if len(pairs) > _MAX_TEST_LINES:
            flags = [f"--ranks-per-host={launch.ranks_per_host}", f"--launcher={launch.launcher}"]
            flags += [f"--op={launch.op}", *(f"--healthy={node}" for node in healthy[:1])]
            plan = shell("laterank", "baseline", "plan", ",".join(suspects), *flags)
            yield _step(f"Print the {len(pairs)} pairwise tests that separate the suspects", plan)
            yield _step("Read their results", check)
        elif pairs:
            yield _step(purpose, *launch.pair_lines(pairs), check)
