"""The node to log in to and the commands to type."""

from collections import Counter
from collections.abc import Sequence

from laterank.baselines.plan import FOLDER, Launch, Launcher, plan_pairs
from laterank.diagnosis.case import Case
from laterank.diagnosis.model import NextStep
from laterank.wording import shell

_MOST_TEST_LINES = 3


class Advisor:
    def __init__(self, case: Case, launcher: Launcher, store_flags: Sequence[str]) -> None:
        self._case, self._launcher, self._store_flags = case, launcher, store_flags
        node_of = case.facts.node_of
        self._nodes = sorted(set(node_of.values()))
        self._suspects = list(dict.fromkeys(each.node or each.host for each in case.cause.suspects))
        self._misconfigured = case.facts.on_sockets or case.facts.without_gpudirect
        self.node = self._first_node()

    def _first_node(self) -> str | None:
        case = self._case
        if case.cause.finding == "uneven_workload":
            return None
        if case.hint:
            return case.facts.node_of.get(case.hint.host, case.hint.host)
        logged = [node for event in self._misconfigured if (node := event.node or event.host)]
        if case.cause.finding in ("none", "unknown"):
            return next(iter(logged), None)
        if case.cause.finding in ("slow_fabric", "all_gpus_slower"):
            return next(iter(logged or sorted(self._nodes, key=lambda node: not case.health.get(node))), None)
        return next(iter(self._suspects), None)

    def steps(self) -> list[NextStep]:
        case, finding = self._case, self._case.cause.finding
        found = [*self._on_node(), *self._settings()]
        if case.cause.is_network:
            found += self._tests()
        elif finding in ("slow_gpu", "late_cpu") and self.node:
            found.append(
                _step(
                    "See whether it was late in other jobs", self._laterank("diagnose", f"--host={self.node}")
                )
            )
        elif finding == "uneven_workload":
            report = self._laterank("report", "--out=report", *self._job_word())
            found.append(_step("See which ranks wait, and when", report))
        elif finding == "unknown":
            found.append(
                _step("Print the settings that record durations, for the job's next start", "laterank env")
            )
        elif finding == "none" and not case.ratings and len(self._nodes) > 1:
            test = self._launch().line(self._nodes[:2], "burn-in.log")
            found.append(
                _step(
                    "Record a baseline on idle hosts", test, self._laterank("baseline", "add", "burn-in.log")
                )
            )
        return found

    def _job_word(self) -> list[str]:
        job = self._case.attempt.job
        return ["--", job] if job.startswith("-") else [job]

    def _laterank(self, command: str, *words: str) -> str:
        at = words.index("--") if "--" in words else len(words)
        return shell("laterank", command, *words[:at], *self._store_flags, *words[at:])

    def _ssh(self, *words: str) -> str:
        # The far shell reads the command a second time, and a name from a log must not pass for an option.
        node = self.node or ""
        plain = shell(*words) == " ".join(words)
        return shell(
            "ssh", *(["--"] if node.startswith("-") else []), node, *(words if plain else [shell(*words)])
        )

    def _on_node(self) -> list[NextStep]:
        case, finding = self._case, self._case.cause.finding
        if not self.node:
            return []
        suspect = next(iter(case.cause.suspects), None)
        pid = case.hint.pid if case.hint else suspect and suspect.pid
        gpu = ["-i", suspect.gpu] if suspect and suspect.gpu else []
        # A pid names another process once the job has ended, and none on the node if it is a container's.
        live = pid and not case.attempt.ended_at and (not suspect or suspect.host == self.node)
        stack = [self._ssh("py-spy", "dump", "--pid", str(pid))] if live else []
        if finding in ("slow_gpu", "all_gpus_slower"):
            query = self._ssh("nvidia-smi", "-q", *gpu, "-d", "CLOCK,PERFORMANCE,TEMPERATURE,POWER,ECC")
            return [_step("Read the clocks, throttle reasons, temperature, power cap and ECC errors", query)]
        if finding == "late_cpu" or case.hint:
            return [_step("See what keeps the CPU busy", self._ssh("top", "-b", "-n", "1"), *stack)]
        if finding == "stall":
            log = self._ssh("dmesg", "-T", "--level=err,warn")
            return [
                _step(
                    "See where it is stuck, and what the kernel logged",
                    *stack,
                    self._ssh("nvidia-smi", *gpu),
                    log,
                )
            ]
        if not case.cause.is_network:
            return []
        if {len(group) for group in case.cause.slow_groups()} == {1}:
            links = [self._ssh("nvidia-smi", "nvlink", flag) for flag in ("--status", "--errorcounters")]
            return [_step("Read the speed and errors of its NVLinks", *links)]
        ports = [each.device.name for each in case.health.get(self.node, []) if each.device.side == "nic"]
        port = ports[0].split(":") if ports else []
        counters = self._ssh(
            "rdma", "statistic", "show", *(["link", "/".join(port)] if len(port) == 2 else [])
        )
        return [_step("Read the port's rate and its counters", self._ssh("ibstat", *port), counters)]

    def _settings(self) -> list[NextStep]:
        if not self._misconfigured or not self.node:
            return []
        if self._misconfigured[0].kind == "socket_fallback":
            purpose = "Check that the job can reach RDMA devices there, and that NCCL_IB_DISABLE is not 1"
            return [_step(purpose, self._ssh("ibv_devinfo"))]
        purpose = "Check for GPUDirect's kernel module, and that each GPU is near a NIC (NCCL_NET_GDR_LEVEL)"
        return [
            _step(
                purpose, self._ssh("grep", "peermem", "/proc/modules"), self._ssh("nvidia-smi", "topo", "-m")
            )
        ]

    def _launch(self) -> Launch:
        """Like the pairwise baselines, where there are any, so that the results compare."""
        tests = Counter((run.op, run.nranks) for run in self._case.own_runs if len(run.hosts) == 2)
        per_host = max(Counter(gpu.host for gpu in self._case.facts.gpus).values(), default=8)
        # A test on fewer GPUs than the job's may miss the NIC at fault.
        op = next(
            (op for (op, nranks), _ in tests.most_common() if op and nranks == 2 * per_host), "AllReduce"
        )
        return Launch(self._launcher, op, per_host)

    def _tests(self) -> list[NextStep]:
        launch, check = self._launch(), self._laterank("baseline", "check", FOLDER)
        healthy = [node for node in self._nodes if node not in self._suspects]
        if {len(group) for group in self._case.cause.slow_groups()} == {1}:
            tests = [
                launch.line([node], f"{FOLDER}/{n}.log")
                for n, node in enumerate(self._suspects[:2] + healthy[:2])
            ]
            return [_step("Once the hosts are idle, test each alone", f"mkdir -p {FOLDER}", *tests, check)]
        if self._case.cause.finding == "slow_fabric":
            # Disjoint pairs: a bad host can slow only one of them.
            pairs = list(zip(self._nodes[:2], self._nodes[:1:-1], strict=False)) or plan_pairs(
                self._nodes, []
            )
            purpose = "Once the hosts are idle, reproduce it small. If all is slow, the job is innocent"
        else:
            pairs = plan_pairs(self._suspects, healthy)
            purpose = "Once the hosts are idle, tell a bad host from a bad pair"
        if len(pairs) <= _MOST_TEST_LINES:
            return [_step(purpose, *launch.pair_lines(pairs), check)] if pairs else []
        flags = [
            f"--ranks-per-host={launch.ranks_per_host}",
            f"--launcher={launch.launcher}",
            f"--op={launch.op}",
        ]
        flags += [f"--healthy={node}" for node in healthy[:1]]
        plan = shell("laterank", "baseline", "plan", *flags, "--", ",".join(self._suspects))
        return [_step(f"Print the {len(pairs)} pairwise tests that separate the suspects", plan)]


def _step(purpose: str, *commands: str) -> NextStep:
    return NextStep(purpose=purpose, commands=list(commands))
