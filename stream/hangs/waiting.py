"""Names the ranks that a hung job waits for, from one kind of counter."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import pairwise

from msgspec.structs import replace

from laterank.model.hang_causes import CAUSES, WaitCause
from laterank.model.hang_facts import DEFAULT_GROUP, Group, Operation, Standing
from laterank.model.wording import counted, listed
from laterank.stream.hangs.directory import RANKS_OF_A_HOST, Directory, Rank
from laterank.stream.hangs.explanation import Explanation
from laterank.stream.hangs.group_members import Groups, statuses
from laterank.stream.hangs.rank_names import names, numbers, operation_name, sentence
from laterank.stream.hangs.wait_graph import UNNUMBERED_OPS, Blocked, WaitGraph

_MOST_DETAILS = 4


class Waiting:
    def __init__(
        self,
        standings: Sequence[Standing],
        groups: Sequence[Group],
        directory: Directory,
        *,
        victims: Collection[Rank] = (),
        complainers: Collection[Rank] = (),
        lines_lost: bool = False,
    ) -> None:
        """`victims` are known from elsewhere to wait. `complainers` have reported an error of a collective.

        With `lines_lost`, silence is no evidence.
        """
        self._complainers, self._has_timeouts = complainers, any(each.timed_out for each in standings)
        self._directory, self._victims, self._lines_lost = directory, victims, lines_lost
        self.statuses = statuses(standings, directory)
        self.groups = Groups(groups, self.statuses, directory)
        self.graph = WaitGraph(self.statuses, self.groups)
        # The hosts that have reported in each file.
        self._hosts_by_file: dict[int | None, set[str | None]] = defaultdict(set)
        for standing in standings:
            if not standing.hearsay and (rank := directory.find(standing.who)):
                self._hosts_by_file[standing.when.file].add(rank.host)

    def explain(self) -> Explanation:
        found = self.mismatch() or self._roots() or self._without_roots()
        found.details += self._positions()
        return found

    def _found(self, cause: WaitCause, culprits: Collection[Rank]) -> Explanation:
        summary = sentence(f"{names(culprits)} {CAUSES[cause].phrase}")
        return Explanation("stalled", cause, summary, sorted(culprits, key=lambda rank: rank.order))

    def mismatch(self) -> Explanation | None:
        calls: dict[tuple[str, int], dict[Rank, Operation]] = defaultdict(dict)
        for rank, status in self.statuses.items():
            # A dump lists a waiting collective among the recent ones, if its number can be compared.
            for call in status.recent if status.complete or status.recent else status.waits:
                if call.group and call.seq is not None and call.op not in (None, *UNNUMBERED_OPS):
                    calls[call.group, call.seq][rank] = call
        for (group, seq), own in sorted(calls.items(), key=lambda item: item[0][1]):
            variants: dict[str, list[Rank]] = defaultdict(list)
            same_op = len({call.op for call in own.values()}) == 1
            sized = same_op and all(call.elements is not None for call in own.values())
            typed = len({call.dtype for call in own.values()}) > 1 and all(
                call.dtype for call in own.values()
            )
            for rank, call in own.items():
                size = f" of {call.elements} {f'{call.dtype} ' if typed else ''}elements" if sized else ""
                variants[f"{call.op}{size}"].append(rank)
            if len(variants) > 1 and not group.startswith("?"):
                return self._explain_mismatch(Operation(group, seq), variants)
        return None

    def _explain_mismatch(self, operation: Operation, variants: dict[str, list[Rank]]) -> Explanation:
        ordered = sorted(variants.items(), key=lambda item: len(item[1]))
        has_majority = len(ordered[-1][1]) > len(ordered[-2][1])
        odd = [rank for _, ranks in (ordered[:-1] if has_majority else ordered) for rank in ranks]
        calls = listed(
            (f"{what} on {names(ranks, brief=True)}" for what, ranks in ordered), "against", most=3
        )
        summary = f"The calls do not match in {operation_name(operation, self.groups.labels)}: {calls}."
        return Explanation("stalled", "mismatch", summary, odd if has_majority or len(odd) == 2 else [])

    def _roots(self) -> Explanation | None:
        roots = self.graph.roots()
        placed = {r for each in self.graph.blocked if self._is_whole(each) for r in each.waiters}
        if any(status.waits and rank not in placed for rank, status in self.statuses.items()):
            roots |= self._few_silent()
        for rank in self._victims:
            roots.pop(rank, None)
        behind = [rank for each in self.graph.blocked if _few_are_stuck(each) for rank in each.waiters]
        silent = [rank for rank in roots if rank not in self.statuses]
        stuck = {rank for each in self.graph.blocked for rank in each.waiters}
        # One that says it timed out, though not in what, is waiting too.
        seen = [r for r in roots if r in self.statuses and (r not in stuck and not self.statuses[r].waits)]
        unstarted = [r for r in roots if r in self.statuses and r not in stuck and self.statuses[r].waits]
        proven = [rank for rank in seen if self.statuses[rank].complete]
        proven += [rank for rank in unstarted if self.statuses[rank].waits[0].started is False]
        # The first rank to time out closes its connections, and others then get an error and no timeout.
        # So does a culprit that comes back too late, so they count where no other rank is missed.
        if any(rank not in self._complainers for rank in (*silent, *seen, *proven)):
            silent = [rank for rank in silent if rank not in self._complainers]
        trusted, unseen = self._split_silent(silent)
        alone = [rank for rank in seen if self._may_wait_for_unseen(rank)]
        seen = [rank for rank in seen if rank not in alone]
        if behind or proven:
            found = self._several({"behind": behind, "absent": proven, "silent": trusted})
        elif trusted:
            # The watchdog's counters show that these never came, though they may wait in another group.
            late = [
                rank
                for rank in seen
                if any(each.completed is not None for each in self.statuses[rank].positions.values())
                or self._is_overtaken(rank)
            ]
            found = self._several({"silent": trusted, "absent": late})
        elif seen and not unseen:
            # These may be waiting in something that is not counted, such as a Recv. The rank that holds up
            # the most groups is the least likely to.
            most = max(roots[rank] for rank in seen)
            found = self._found("absent", [rank for rank in seen if roots[rank] == most])
        elif unseen or alone:
            found = Explanation("stalled", "unknown", "")
            found.missing += [
                f"A member that has no dump in the input may be holding up {names(alone, brief=True)}."
            ] * bool(alone)
        else:
            return None
        if unseen and not self._lines_lost:
            found.missing.append(self._ask_for(unseen))
        return found

    def _is_overtaken(self, rank: Rank) -> bool:
        """Whether another member has gone on from the rank's latest collective, which has then finished."""
        recent = self.statuses[rank].recent
        return bool(recent) and max(self._counts(recent[-1].group), default=0) > (recent[-1].seq or 0)

    def _may_wait_for_unseen(self, rank: Rank) -> bool:
        """Gloo's dumps show neither who is in a group, nor whether the latest collective has finished."""
        status = self.statuses[rank]
        # With the job's output at hand, a rank that waited would have said so.
        if status.complete or not status.recent or self._has_timeouts:
            return False
        group = status.recent[-1].group or ""
        return len(self._counts(group)) == 1 and not self.groups.is_whole(group)

    def _counts(self, group: str | None) -> list[int]:
        key = group or "", None
        return [each.positions[key].enqueued for each in self.statuses.values() if key in each.positions]

    def _several(self, by_cause: dict[WaitCause, list[Rank]]) -> Explanation:
        first, *others = [self._found(cause, set(ranks)) for cause, ranks in by_cause.items() if ranks]
        for other in others:
            first.summary += f" {other.summary}"
            first.culprits += other.culprits
        return first

    def _few_silent(self) -> Counter[Rank]:
        """Any silent rank may be in a group whose members are unknown. That helps only if few are."""
        every = self._directory.members([range(self._directory.size)])[0].values()
        silent = [rank for rank in every if rank not in self.statuses]
        complained = sum(rank in self._complainers for rank in silent)
        return Counter(silent if len(silent) - complained < len(self.statuses) + complained else [])

    def _split_silent(self, silent: list[Rank]) -> tuple[list[Rank], list[Rank]]:
        """Those whose report would be in the input had they made one, and the others."""
        reporters = [rank for rank, status in self.statuses.items() if not status.hearsay]
        # The others may just have been stopped before their own timeouts.
        alone = len(reporters) == 1 and len(silent) > 1
        if self._lines_lost or alone or len(reporters) < len(self.statuses):
            return [], silent
        hosts = {rank.host for rank in reporters} - {None}
        job_wide = any(len(own - {None}) > 1 for own in self._hosts_by_file.values())
        isolated = self._isolated() if len(reporters) > 1 else set()
        trusted = {
            rank: None
            for rank in silent
            if rank.host in hosts
            or rank.files & self._hosts_by_file.keys()
            or (job_wide and rank.files)
            or rank.rank in isolated
        }
        return list(trusted), [rank for rank in silent if rank not in trusted]

    def _isolated(self) -> set[int]:
        """The silent ranks that are too few in a row to be a whole host."""
        size, reported = self._directory.size, {rank.rank for rank in self.statuses if rank.rank is not None}
        found: set[int] = set()
        for before, after in pairwise([-1, *sorted(reported), size]):
            run = range(before + 1, after)
            if len(run) < (2 if before < 0 or after == size else RANKS_OF_A_HOST):
                found.update(run)
        return found

    def _ask_for(self, unseen: list[Rank]) -> str:
        if not self.groups.is_whole(DEFAULT_GROUP):
            return (
                f"The input has reports from only {counted(len(self.statuses), 'rank')}, so the culprit may "
                "be among the others. Add the logs or dumps of the other hosts."
            )
        if len(self.statuses) == 1:
            return f"The other ranks' output is needed: {names(unseen, brief=True)} reported nothing."
        size = f" of {self._directory.size}" if self._directory.size_is_known else ""
        known = (
            numbers(rank.rank for rank in unseen if rank.rank is not None)
            if unseen[0].rank is not None
            else ""
        )
        return (
            f"The input has no report from {known or names(unseen)}{size}, so the culprit may be there. "
            "Add the logs or dumps of the other hosts."
        )

    def _without_roots(self) -> Explanation:
        blocked = self.graph.blocked
        if any(each.finished for each in blocked):
            return Explanation("stalled", "diverged", "The ranks are in different collectives.")
        inside = [each for each in blocked if not each.awaited and self._is_whole(each)]
        ranks = {rank for each in inside for rank in each.waiters}
        cause: WaitCause = "inside" if ranks else "deadlock"
        ranks = ranks or set(self.graph.cycle())
        if len(ranks) < 2:
            return Explanation("stalled", "unknown", "")
        found = self._found(cause, ranks)
        if len(inside) > 1 and not all(each.operation.peer is not None for each in inside):
            found.summary = sentence(f"{names(ranks)} are in collectives that all their members have entered")
        if 2 * len(ranks) > len(self.statuses):
            found.culprits = []
        if not self._directory.size_is_known and cause == "inside":
            found.cause = "unknown"
            found.summary = ""
        return found

    def _is_whole(self, blocked: Blocked) -> bool:
        return self.groups.is_whole(blocked.operation.group or "")

    def _shared_call(self, blocked: Blocked) -> Operation:
        """Without the op, if the ranks have called different ones."""
        call = blocked.operation
        waits = (wait for rank in blocked.waiters for wait in self.statuses[rank].waits)
        ops = {wait.op for wait in waits if (wait.group, wait.seq) == (call.group, call.seq)}
        return replace(call, op=None) if len(ops - {None, *UNNUMBERED_OPS}) > 1 else call

    def _positions(self) -> list[str]:
        """Who waits where: first in the operations that lead straight to the culprits."""
        roots = self.graph.roots()
        merged: dict[str, list[Rank]] = defaultdict(list)
        for each in sorted(
            self.graph.blocked,
            key=lambda each: (
                not each.finished,
                not any(r in roots for r in each.awaited),
                -len(each.waiters),
            ),
        ):
            text = operation_name(self._shared_call(each), self.groups.labels)
            if each.finished:
                text += f", which {names(each.finished, brief=True)} finished"
            merged[text] += each.waiters
        found = [
            sentence(f"{names(set(ranks), brief=True)} wait{'s' * (len(set(ranks)) == 1)} in {text}")
            for text, ranks in list(merged.items())[:_MOST_DETAILS]
        ]
        if rest := {rank for ranks in list(merged.values())[_MOST_DETAILS:] for rank in ranks}:
            found.append(f"In other operations, {names(rest, brief=True)} wait as well.")
        return found


def _few_are_stuck(blocked: Blocked) -> bool:
    """Where most members are stuck, the one that got through is as likely to have skipped a call."""
    return bool(blocked.finished) and len(blocked.waiters) <= len(blocked.finished)
