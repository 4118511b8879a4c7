"""Gathers what the judge has found into rows for the store."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa

from laterank.formats.columnar.arrow_rows import Names, numbers, table_of_rows
from laterank.model.incidents import Incident
from laterank.model.tables import SCHEMAS, Rows
from laterank.stream.columns import Array, Columns, concat, length
from laterank.stream.job_facts import Series
from laterank.stream.judge.attempt import Attempt, scores_of
from laterank.stream.judge.closed_attempts import Roster
from laterank.stream.judge.incident_tracker import REFRESH_US, IncidentTracker
from laterank.stream.judge.layout import Layout
from laterank.stream.stage_options import StageOptions

_PLACE = ("host", "pid", "node", "cluster", "labels")
_NUMERIC = ("pid", "slot", "rank", "nranks", "nnodes")


class _Identities(dict[str, Array | Names]):
    """The columns that say which series a row is about. Each is made when it is first asked for."""

    def __init__(self, every: Sequence[Series]) -> None:
        self._every = every

    def __missing__(self, name: str) -> Array | Names:
        if name == "transfer_op":
            # A Send and its Recv are one transfer, whichever of the two names the row.
            values = ["Send" if each.op == "Recv" else each.op for each in self._every]
        else:
            values = list(map(attrgetter(f"place.{name}" if name in _PLACE else name), self._every))
        return self.setdefault(name, np.array(values, np.int32) if name in _NUMERIC else Names(values))


def _names(layout: Layout, of: str) -> _Identities:
    """The identity columns of the layout's series or GPUs, cached along with all else that it derives."""
    cache = vars(layout)
    if f"names of {of}" not in cache:
        cache[f"names of {of}"] = _Identities(getattr(layout, of))
    names: _Identities = cache[f"names of {of}"]
    return names


_FIELDS = {name: [(field.name, field.type) for field in schema] for name, schema in SCHEMAS.items()}


def _table(name: str, columns: Columns, names: _Identities, rows: Array, **constants: str) -> pa.Table:
    """NaN in `columns` becomes NULL. `rows` picks each row's identity among `names`."""
    arrays = []
    for column, kind in _FIELDS[name]:
        if column in constants:
            arrays.append(Names([constants[column]]).take(rows))
        elif column in columns:
            arrays.append(numbers(columns[column], kind))
        else:
            picked = names["transfer_op" if (name, column) == ("transfers", "op") else column].take(rows)
            arrays.append(pa.array(picked) if isinstance(picked, np.ndarray) else picked)
    return pa.Table.from_arrays(arrays, schema=SCHEMAS[name])


class Results:
    def __init__(self, options: StageOptions) -> None:
        self._options = options
        self._tables: dict[str, list[pa.Table]] = defaultdict(list)
        self._rows: dict[str, list[dict[str, Any]]] = defaultdict(list)
        # Windows are turned into Arrow together, which costs far less than one by one.
        self._windows: dict[int, tuple[Attempt, dict[str, list[Columns]]]] = {}
        # Of each attempt that has rows here. Few are ever asked for.
        self.rosters: dict[str, Callable[[], Roster]] = {}

    @property
    def job_rows(self) -> list[dict[str, Any]]:
        return self._rows["jobs"]

    def add_window(self, attempt: Attempt, rows: Columns, fastest: Columns) -> None:
        parts = self._windows.setdefault(id(attempt), (attempt, defaultdict(list)))[1]
        self.rosters[attempt.id] = attempt.roster
        start_us, scores = int(rows["window"][0]), scores_of(attempt, rows, self._options)
        count = len(scores["score"])
        stamp = {"window": np.full(count, start_us), "version": np.full(count, attempt.records)}
        parts["scores"].append(scores | stamp | {"number": np.arange(count)})
        parts["rank_windows"].append(rows)
        if length(fastest):
            parts["transfers"].append(fastest)
        own_us, score = (scores[name][~np.isnan(scores[name])] for name in ("own_us", "score"))
        own = float(own_us.mean()) / self._options.window_us if len(own_us) else None
        transfer_part = attempt.activity.transfer_part()
        self._rows["job_windows"].append(
            {
                "job": attempt.job,
                "attempt": attempt.id,
                "window_start": start_us,
                "window_end": attempt.closed_us,
                "gpus": count,
                "records": int(rows["ops"].sum()),
                "coverage": attempt.window_coverage,
                "step_us": round(attempt.scorer.step_us) or None,
                "own_share": own,
                "transfer_share": None if own is None else (1 - own) * transfer_part,
                "wait_share": None if own is None else (1 - own) * (1 - transfer_part),
                "top_score": float(score.max()) if len(score) else None,
                "version": attempt.records,
            }
        )

    def add_attempt(self, attempt: Attempt) -> dict[str, Any]:
        """Writes what has changed of the attempt, its members and its incidents. Returns any new row."""
        state = (
            attempt.last_us // REFRESH_US,
            f"{attempt.verdict()} {attempt.life.state}",
            attempt.late_records,
        )
        reshaped = attempt.members_revision != attempt.layout.revision
        if state == attempt.written and not (attempt.life.has_ended or attempt.incidents.changed or reshaped):
            return {}
        self.rosters[attempt.id] = attempt.roster
        attempt.written, attempt.writes = state, attempt.writes + 1
        version, layout = attempt.records + attempt.writes, attempt.layout
        self.add_incidents(attempt.incidents, version)
        row = {
            "job": attempt.job,
            "attempt": attempt.id,
            "started_at": attempt.started_us,
            "ended_at": attempt.last_us if attempt.life.has_ended else None,
            "updated_at": attempt.last_us,
            "gpus": len(layout.gpus),
            "nodes": int(layout.host.max()) + 1,
            "verdict": attempt.verdict(),
            "state": attempt.life.state,
            "coverage": attempt.coverage(),
            "gpu_hours_lost": None
            if attempt.verdict() == "insufficient_data"
            else attempt.incidents.gpu_hours_lost,
            "step_us": round(attempt.scorer.step_us) or None,
            "records": attempt.records,
            "late_records": attempt.late_records,
            "cluster": attempt.cluster,
            "labels": attempt.labels,
            "missing": (attempt.missing or attempt.doubt())
            if attempt.verdict() == "insufficient_data"
            else None,
            "blind_spots": attempt.blind_spots,
            "version": version,
        }
        self.add_job(row)
        if reshaped:
            attempt.members_revision = layout.revision
            self._add_members(attempt, version)
            for part in attempt.parts:
                self.add_job(row | {"attempt": part, "merged_into": attempt.id})
        return row

    def add_job(self, row: dict[str, Any]) -> None:
        self._rows["jobs"].append(row)

    def add_event(self, row: dict[str, Any]) -> None:
        self._rows["events"].append(row)

    def add_incidents(self, incidents: IncidentTracker, version: int) -> None:
        latest = {incident.id: incident for incident in map(Incident.model_validate_json, incidents.changed)}
        incidents.changed = []
        self._rows["incidents"] += [incident.as_row() | {"version": version} for incident in latest.values()]

    def _add_members(self, attempt: Attempt, version: int) -> None:
        layout = attempt.layout
        series = np.array(
            list({(each.comm, each.rank): at for at, each in enumerate(layout.series)}.values())
        )
        stage = layout.stage[layout.of_series["gpu"][series]]
        columns = {"stage": np.where(stage < 0, np.nan, stage), "version": np.full(len(series), version)}
        names = _names(layout, "series")
        self._tables["members"].append(
            _table("members", columns, names, series, job=attempt.job, attempt=attempt.id)
        )

    def flush_windows(self) -> None:
        """Names the gathered windows' rows. Must run before an attempt's layout changes."""
        for attempt, parts in self._windows.values():
            layout, labels = attempt.layout, {"job": attempt.job, "attempt": attempt.id}
            for name, build in (("scores", dict), ("rank_windows", _rank_windows), ("transfers", _transfers)):
                if not parts[name]:
                    continue
                rows = concat(parts[name])
                if name != "scores":
                    rows["bus_factor"] = layout.of_series["bus_factor"][rows["series"]]
                    rows["number"] = rows["series"]
                columns = build(rows) | {"window_start": rows["window"]}
                columns["window_end"] = rows["window"] + self._options.window_us
                names = _names(layout, "gpus" if name == "scores" else "series")
                self._tables[name].append(_table(name, columns, names, rows["number"], **labels))
        self._windows.clear()

    def rows(self) -> Rows:
        self.flush_windows()
        for name, rows in self._rows.items():
            if rows:
                self._tables[name].append(table_of_rows(SCHEMAS[name], rows))
        return {name: pa.concat_tables(tables) for name, tables in self._tables.items()}


def _rank_windows(rows: Columns) -> Columns:
    matched = np.where(rows["matched"] > 0, 1, np.nan)
    return {name: rows[name] for name in ("ops", "bytes", "exec_us", "last_seq")} | {
        "exec_us_p50": rows["p50_us"],
        "exec_us_p99": rows["p99_us"],
        # The view derives it. Stored, it would take a third of all the windows' disk space.
        "busbw_gbs": np.full(len(matched), np.nan),
        "wait_us": rows["wait_us"] * matched,
        "late_us": rows["late_us"] * matched,
        "coverage": rows["ops"] / np.maximum(rows["expected"], rows["ops"]),
        "version": rows["ops"] + rows["matched"] + rows["complete"],
    }


def _transfers(rows: Columns) -> Columns:
    return {name: rows[name] for name in ("size_class", "total_bytes", "bytes", "exec_us")} | {
        "ops": rows["count"],
        "busbw_gbs": rows["bytes"] * rows["bus_factor"] / rows["exec_us"] / 1e3,
        "rank": np.where(rows["sender"] < 0, np.nan, rows["sender"]),
        "peer": np.where(rows["receiver"] < 0, np.nan, rows["receiver"]),
        "version": rows["count"] * rows["ends"],
    }
