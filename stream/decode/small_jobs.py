"""Lets jobs with little text share one call of the decoder, which costs as much as a thousand records."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from laterank.model.batches import join_rows
from laterank.model.tables import Rows
from laterank.stream.columns import Runs, changes
from laterank.stream.decode.decoder import JobInput

_SMALL_BYTES = 512 << 10
# Each job's columns of names keep the dictionary of its whole group, which later stages read through.
_JOBS_IN_A_GROUP = 32


def groups(inputs: dict[str, JobInput], repeatable_kinds: Collection[str]) -> Iterator[list[str]]:
    """If a group fails, its jobs are decoded again one by one, so only some formats can be in a group."""
    small = []
    for name, job in inputs.items():
        is_small = sum(source.end - source.start for source in job.sources) < _SMALL_BYTES
        if is_small and all(source.chunks[0].kind in repeatable_kinds for source in job.sources):
            small.append(name)
        else:
            yield [name]
    for start in range(0, len(small), _JOBS_IN_A_GROUP):
        yield small[start : start + _JOBS_IN_A_GROUP]


def joined(jobs: list[JobInput]) -> JobInput:
    sources = [source for job in jobs for source in job.sources]
    return JobInput(sources, [refusal for job in jobs for refusal in job.refusals])


def rows_by_job(rows: Rows) -> dict[str, Rows]:
    parts: dict[str, list[Rows]] = defaultdict(list)
    for kind, table in rows.items():
        jobs = table["job"].combine_chunks()
        names, codes = jobs.dictionary.to_pylist(), jobs.indices.to_numpy()
        runs = Runs(changes(codes))
        for start, size in zip(runs.starts.tolist(), runs.sizes.tolist(), strict=True):
            parts[names[codes[start]]].append({kind: table.slice(start, size)})
    return {name: join_rows(each) for name, each in parts.items()}
