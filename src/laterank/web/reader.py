"""Runs the dashboard's queries, with fixed SQL, bound parameters and a time limit."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from laterank.analysis.baselines.catalog import load_runs
from laterank.analysis.baselines.reference import Reference
from laterank.analysis.stored_rows import SINCE, UNTIL, microseconds, time_bounds
from laterank.model.errors import BadInput
from laterank.store.client import Parameters, Store
from laterank.store.node_labels import load_labels
from laterank.store.rolled_tables import BUCKET_S, ROLLED
from laterank.web.request_params import COLUMNS, PlaceQuery, RangeQuery, Span, cut

# A rolled-up row is drawn where it starts, so no column may be shorter than it.
_WINDOW_LENGTH = f"""
    SELECT greatest(
        anyIf(dateDiff('microsecond', window_start, window_end), version < {ROLLED}),
        if(max(version) < {ROLLED}, 0, {BUCKET_S * 10**6})) AS window_us
    FROM stored_job_windows
    WHERE ({{job:String}} = '' OR job = {{job:String}}) AND window_start >= {SINCE} - {BUCKET_S}
        AND window_start < {UNTIL}
        AND (window_start >= {SINCE} OR (version >= {ROLLED} AND window_end > {SINCE}))
    HAVING count() > 0"""
# One clock that is ahead, by hours or years, must not drag the range away from everybody else's data.
_EXTENT = """
    SELECT minOrNull(began) AS first, minOrNullIf(began, ended >= newest - INTERVAL 1 HOUR) AS first_recent,
        maxOrNull(newest) AS latest
    FROM (
        SELECT began, ended, coalesce(
            maxOrNullIf(ended, toUnixTimestamp64Micro(ended) <= {{horizon_us:Int64}}) OVER (),
            max(ended) OVER ()) AS newest
        FROM ({}))"""
_CLUSTERS = """SELECT ifNull(cluster, '') AS name FROM stored_jobs
    UNION DISTINCT SELECT ifNull(cluster, '') FROM stored_agents"""
_CALLS_WINDOW_US = 1_000_000
_MOST_AHEAD = timedelta(minutes=10)


class NotFound(BadInput):
    """The store has no such job or host."""


@dataclass(frozen=True)
class Extent:
    """When there is data. All but `now` are None if there is none."""

    first: datetime | None
    # The start of what was active in the latest hour.
    first_recent: datetime | None
    latest: datetime | None
    now: datetime

    def bounds(self, query: RangeQuery) -> tuple[datetime, datetime]:
        end = self.latest or self.now
        first = self.first if query.has_range else self.first_recent
        return query.bounds(first or end - timedelta(hours=1), end)


class Reader(Store):
    """A store that applies the time limit to every query, including those of the diagnosis."""

    def __init__(self, store: Store, timeout_s: float, now: Callable[[], datetime] | None = None) -> None:
        super().__init__(store._backend)
        self.now = now or (lambda: datetime.now(UTC))
        self._timeout_s = timeout_s
        self._reference = (0, Reference([]))

    def query(self, sql: str, parameters: Parameters = None, *, timeout_s: float | None = None) -> pa.Table:
        return super().query(sql, parameters, timeout_s=timeout_s or self._timeout_s)

    def reference(self) -> Reference:
        """The baselines, which are read again only when their runs have changed."""
        digest = self.rows("SELECT groupBitXor(cityHash64(run_id)) AS digest FROM baseline_runs")[0]["digest"]
        if digest != self._reference[0]:
            self._reference = (digest, Reference(load_runs(self)))
        return self._reference[1]

    def has_inventory(self) -> bool:
        """Without the scheduler's lists the view `unwatched` is empty, and it is slow to plan."""
        return bool(self.rows("SELECT 1 FROM stored_inventory LIMIT 1"))

    def filters(self, query: PlaceQuery) -> dict[str, Any]:
        """The query's own, and the nodes that have its label from an imported topology, as CLUSTER/NODE."""
        found = query.filters()
        clusters = [row["name"] for row in self.rows(_CLUSTERS)] if query.label else []
        nodes = [
            f"{cluster}/{node}"
            for cluster in clusters
            for node, labels in load_labels(self, cluster).items()
            if labels.get(found["label_key"]) == found["label_value"]
        ]
        return found | {"imported_nodes": nodes}

    def span(
        self, query: RangeQuery, activity: str, parameters: Mapping[str, Any], step_us: int | None = None
    ) -> Span:
        return self.columns(query, self.extent(activity, parameters), parameters.get("job", ""), step_us)

    def extent(self, activity: str, parameters: Mapping[str, Any]) -> Extent:
        """`activity` is SQL whose columns `began` and `ended` say when there is data."""
        horizon_us = microseconds(self.now() + _MOST_AHEAD)
        row = self.rows(_EXTENT.format(activity), {**parameters, "horizon_us": horizon_us})[0]
        return Extent(**row, now=self.now())

    def columns(self, query: RangeQuery, extent: Extent, job: str, step_us: int | None) -> Span:
        """Resolves the range, and cuts it into columns of whole windows."""
        since, until = extent.bounds(query)
        windows = self.rows(_WINDOW_LENGTH, {"job": job, **time_bounds(since, until)})
        window_us = windows[0]["window_us"] if windows else _CALLS_WINDOW_US
        # A column shorter than the job's step could hold no record, and would show as a gap.
        return cut(since, until, window_us * max(1, math.ceil((step_us or 0) / window_us)), extent.latest)


def grid(table: pa.Table, name: str, span: Span) -> NDArray[np.float64]:
    """A column of `-Resample` arrays, as one row of the span's columns for each row of the table."""
    values = table[name].combine_chunks().flatten().to_numpy(zero_copy_only=False)
    return np.asarray(values, dtype=np.float64).reshape(-1, COLUMNS)[:, : span.columns]
