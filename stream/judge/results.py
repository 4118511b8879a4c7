"""Gathers what the judge has found into rows for the store."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from laterank.formats.columnar.arrow_rows import table_of_rows
from laterank.model.incidents import Incident
from laterank.model.tables import SCHEMAS, Rows
from laterank.stream.columns import Columns, concat, length
from laterank.stream.judge.attempt import Attempt, scores_of
from laterank.stream.judge.closed_attempts import ClosedAttempts, Roster
from laterank.stream.judge.incident_tracker import REFRESH_US, IncidentTracker
from laterank.stream.judge.layout import Layout
from laterank.stream.judge.result_tables import Identities, Piece, table_of_pieces
from laterank.stream.stage_options import StageOptions


def _identities(layout: Layout, of: str) -> Identities:
    """Those of the layout's series or GPUs, cached along with all else that it derives."""
    cache = vars(layout)
    if f"names of {of}" not in cache:
        cache[f"names of {of}"] = Identities.of(getattr(layout, of))
    identities: Identities = cache[f"names of {of}"]
    return identities


class Results:
    """Of one job."""

    def __init__(self, options: StageOptions) -> None:
        self._options = options
        # By table: the rows that come as columns, and those that come one by one.
        self.pieces: dict[str, list[Piece]] = defaultdict(list)
        self.rows: dict[str, list[dict[str, Any]]] = defaultdict(list)
        # An attempt's windows make one piece, for as long as its layout stays.
        self._windows: dict[int, tuple[Attempt, dict[str, list[Columns]]]] = {}
        # Of each attempt that has rows here. Few are ever asked for.
        self.rosters: dict[str, Callable[[], Roster]] = {}

    def add_window(self, attempt: Attempt, rows: Columns, fastest: Columns) -> None:
        parts = self._windows.setdefault(id(attempt), (attempt, defaultdict(list)))[1]
        self.rosters[attempt.id] = attempt.roster
        start_us, scores = int(rows["window"][0]), scores_of(attempt, rows, self._options)
        count = len(scores["score"])
        stamp = {"window": np.full(count, start_us), "version": np.full(count, attempt.records)}
        parts["scores"].append(scores | stamp | {"series": np.arange(count)})
        parts["rank_windows"].append(rows)
        if length(fastest):
            parts["transfers"].append(fastest)
        own_us, score = (scores[name][~np.isnan(scores[name])] for name in ("own_us", "score"))
        own = float(own_us.mean()) / self._options.window_us if len(own_us) else None
        transfer_part = attempt.activity.transfer_part()
        self.rows["job_windows"].append(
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
        self.rows["jobs"].append(row)

    def add_event(self, row: dict[str, Any]) -> None:
        self.rows["events"].append(row)

    def add_incidents(self, incidents: IncidentTracker, version: int) -> None:
        latest = {incident.id: incident for incident in map(Incident.model_validate_json, incidents.changed)}
        incidents.changed = []
        self.rows["incidents"] += [incident.as_row() | {"version": version} for incident in latest.values()]

    def _add_members(self, attempt: Attempt, version: int) -> None:
        layout = attempt.layout
        series = np.array(
            list({(each.comm, each.rank): at for at, each in enumerate(layout.series)}.values())
        )
        stage = layout.stage[layout.of_series["gpu"][series]]
        columns = {"stage": np.where(stage < 0, np.nan, stage), "version": np.full(len(series), version)}
        piece = Piece(attempt.job, attempt.id, _identities(layout, "series"), columns | {"series": series})
        self.pieces["members"].append(piece)

    def flush_windows(self) -> None:
        """Names the gathered windows' rows. Must run before an attempt's layout changes."""
        for attempt, parts in self._windows.values():
            for name, windows in parts.items():
                rows, layout = concat(windows), attempt.layout
                if name == "transfers":
                    rows["bus_factor"] = layout.of_series["bus_factor"][rows["series"]]
                identities = _identities(layout, "gpus" if name == "scores" else "series")
                self.pieces[name].append(Piece(attempt.job, attempt.id, identities, rows))
        self._windows.clear()

    def protect(self, closed: ClosedAttempts, job: str, clock_ms: int) -> None:
        """Leaves out the rows that would spoil those of an attempt that has ended."""
        skew_us = self._options.max_skew_s * 1e6
        if remainders := closed.protect(job, self.rows, self.rosters, clock_ms, skew_us):
            # These rows are about a whole attempt, so a remainder's would replace better ones.
            windows, transfers = self.rows["job_windows"], self.pieces["transfers"]
            self.rows["job_windows"] = [row for row in windows if row["attempt"] not in remainders]
            self.pieces["transfers"] = [piece for piece in transfers if piece.attempt not in remainders]


def tables_of(results: Iterable[Results], window_us: int) -> Rows:
    pieces: dict[str, list[Piece]] = defaultdict(list)
    rows: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for result in results:
        for name, more_pieces in result.pieces.items():
            pieces[name] += more_pieces
        for name, more_rows in result.rows.items():
            rows[name] += more_rows
    tables = {name: table_of_pieces(name, each, window_us) for name, each in pieces.items() if each}
    return tables | {name: table_of_rows(SCHEMAS[name], each) for name, each in rows.items() if each}
