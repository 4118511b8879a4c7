"""An alert, whoever raises it and whoever receives it."""

import re
from collections.abc import Mapping
from datetime import datetime

import msgspec

# For every query that alerting makes: a store that hangs must not hold its threads for good.
QUERY_TIMEOUT_S = 10


class Alert(msgspec.Struct, frozen=True):
    # Equal in every notice of one alert, and all that a receiver needs to drop a repeat.
    id: str
    # What raised it: incidents, agents, or a rule. An alert that its source stops raising is resolved.
    source: str
    # To route by. `alertname` and `severity` are always there.
    labels: dict[str, str]
    # To read. `summary` is always there.
    annotations: dict[str, str]
    starts_at: datetime
    ends_at: datetime | None = None
    silenced: bool = False
    # False where the evidence is too old to start telling anyone.
    fresh: bool = True


def make_labels(own: Mapping[str, object], operators: Mapping[str, object]) -> dict[str, str]:
    """Names that Alertmanager accepts, without the unknown values. Ours win over the operator's."""
    labels = {re.sub(r"\W|^(?=\d)|^$", "_", key, flags=re.ASCII): value for key, value in operators.items()}
    return known(labels) | known(own)


def known(values: Mapping[str, object]) -> dict[str, str]:
    return {key: str(value) for key, value in values.items() if value not in (None, "")}
