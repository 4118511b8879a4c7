"""Keeps the `culprits` table current: what the whole store says of each slow-network incident."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa
from pydantic import ValidationError

from laterank.analysis.diagnosis.stored_attempts import ALWAYS, Span
from laterank.analysis.fleet.faults import MEMORY
from laterank.analysis.fleet.locate import Locator
from laterank.analysis.fleet.stored_witnesses import StoredWitnesses
from laterank.analysis.stored_rows import SINCE, UNTIL, microseconds, read_incidents
from laterank.model.culprit import NETWORK_VERDICTS
from laterank.model.errors import Unavailable
from laterank.model.incidents import Incident
from laterank.model.tables import SCHEMAS
from laterank.store.client import Store

_OF_NETWORK = f"verdict IN {NETWORK_VERDICTS}"
_ANY_OF_NETWORK = f"SELECT 1 FROM stored_incidents WHERE {_OF_NETWORK} LIMIT 1"
_WITHOUT_CULPRIT = f"""
SELECT min(onset_at) AS since, max(updated_at) AS until FROM stored_incidents FINAL
WHERE {_OF_NETWORK} AND (job, id) NOT IN (SELECT job, id FROM stored_culprits) HAVING count() > 0
"""


@contextmanager
def waiting_for_upgrade() -> Iterator[None]:
    """A newer worker's verdict or evidence must not stop a sink, which can still store and alert."""
    try:
        yield
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise Unavailable(f"this release cannot read a stored row's {field}. Upgrade laterank.") from None


def _around(span: Span) -> Span:
    return Span.of(span.since - MEMORY, span.until + MEMORY)


def update_culprits(store: Store, changed: Span = ALWAYS) -> None:
    """Reconsiders the incidents that evidence from this span of event time may bear on."""
    # The view of incidents takes ten times as long to ask, even when it is empty.
    if not store.rows(_ANY_OF_NETWORK):
        return
    wanted = _around(changed)
    # These incidents are in turn compared with others that are near to them.
    overlapping = f"WHERE {_OF_NETWORK} AND onset_at <= {UNTIL} AND updated_at >= {SINCE} ORDER BY job, id"
    by_cluster = defaultdict(list)
    for incident in read_incidents(store, overlapping, _around(wanted).parameters):
        by_cluster[incident.cluster].append(incident)
    found = [row for key, own in by_cluster.items() for row in _culprit_rows(store, key, own, wanted)]
    if not found:
        return
    jobs = {"jobs": sorted({row["job"] for row in found})}
    stored = store.rows("SELECT * FROM culprits WHERE job IN {jobs:Array(String)}", jobs)
    before = {(row["job"], row["id"]): row for row in stored}
    version = {"version": microseconds(datetime.now(UTC))}
    rows = [row | version for row in found if before.get((row["job"], row["id"])) != row]
    store.insert("culprits", pa.Table.from_pylist(rows, SCHEMAS["culprits"]))


@waiting_for_upgrade()
def add_missing_culprits(store: Store) -> None:
    """It costs one small query unless an incident is new."""
    for row in store.rows(_WITHOUT_CULPRIT):
        update_culprits(store, Span(**row))


def _culprit_rows(
    store: Store, cluster: str | None, incidents: Sequence[Incident], wanted: Span
) -> Iterator[dict[str, Any]]:
    witnesses = StoredWitnesses(store, cluster, incidents)
    locator = Locator(witnesses.faults, witnesses)
    for incident, fault in zip(incidents, witnesses.faults, strict=True):
        if incident.onset_at <= wanted.until and incident.updated_at >= wanted.since:
            culprit = locator.culprit(fault)
            if culprit.node:
                culprit.host = witnesses.hosts.get((incident.job, culprit.node), incident.host)
            yield {"job": incident.job, "id": incident.id} | culprit.model_dump()
