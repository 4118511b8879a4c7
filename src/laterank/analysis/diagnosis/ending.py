"""How a job ended that neither hung nor failed, as far as its output says."""

from collections.abc import Sequence

from laterank.analysis.diagnosis.case import Case
from laterank.model.wording import counted

_BY_REASON = {
    "TIME LIMIT": "Slurm stopped it at its time limit.",
    "PREEMPTION": "Slurm preempted it.",
    "JOB REQUEUE": "Slurm stopped it to requeue it.",
}


def cancellation(case: Case) -> str | None:
    cancels = [each for each in case.facts.logged("exit") if each.detail.get("cause") == "cancelled"]
    reasons = [_BY_REASON[reason] for each in cancels if (reason := each.detail.get("reason")) in _BY_REASON]
    return next(iter(reasons), "It was told to stop, for example by scancel or Ctrl-C.") if cancels else None


def headline_ending(case: Case, cases: Sequence[Case]) -> str | None:
    """For a job of which little else can be said. Events carry no attempt, so it must have only one."""
    if (case.cause.verdict, case.attempt.state, len(cases)) != ("insufficient_data", "finished", 1):
        return None
    if cancelled := cancellation(case):
        return f"{cancelled} No hang or failure shows before that."
    closed = sum(each.count for each in case.facts.logged("shutdown"))
    if closed >= case.attempt.gpus > 0:
        return f"It ended in order: {counted(case.attempt.gpus, 'rank')} closed NCCL."
    if dumps := sum(each.count for each in case.facts.logged("dump")):
        return (
            f"No rank is seen to wait in {counted(dumps, 'Flight Recorder dump')}. "
            "A rank that died may have left none, and shows only in the job's output."
        )
    return "Its files show no hang or failure, and do not say whether it ran to its end."
