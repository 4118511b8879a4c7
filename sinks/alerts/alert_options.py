"""Where alerts go."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import Field, SecretStr, field_validator

from laterank.runtime.settings import Options, Placeholder


class AlertOptions(Options):
    alertmanager: Annotated[list[str], Placeholder("URL")] = Field(
        [], repr=False, description="an Alertmanager's URL; repeat it for each member of a cluster"
    )
    webhook: Annotated[list[str], Placeholder("URL")] = Field(
        [], repr=False, description="a URL that is sent each alert as JSON"
    )
    webhook_token: SecretStr | None = Field(None, description="the bearer token for webhooks")
    slack_url: SecretStr | None = Field(None, description="a Slack incoming webhook's URL")
    alert_ca: Path | None = Field(None, description="a PEM file of the CA of the receivers' certificates")
    dashboard_url: Annotated[str | None, Placeholder("URL")] = Field(
        None, description="where people reach `laterank serve`, for the links in alerts"
    )
    alert_db: Annotated[str | None, Placeholder("URL")] = Field(
        None, description="where people reach ClickHouse, for the commands in alerts (default: --db)"
    )
    alert_critical_gpu_hours: float = Field(
        0.0, ge=0, description="an incident that loses fewer GPU-hours than this each hour is only a warning"
    )
    alert_max_age_s: float = Field(
        3600.0, gt=0, le=1e10, description="send no alert whose evidence is older than this"
    )
    alert_resend_s: float = Field(
        60.0, ge=1, le=86400, description="seconds between the repeats of a firing alert to Alertmanager"
    )
    agent_timeout_s: float = Field(
        60.0, gt=0, le=1e10, description="alert when an agent has sent no heartbeat for this long"
    )
    alert_rule: list[Path] = Field(
        [], description="a .sql file, or a folder of them; each row returned is an alert"
    )
    alert_rule_interval_s: float = Field(15.0, ge=0.5, description="seconds between runs of the alert rules")

    @property
    def asks_for_alerts(self) -> bool:
        """`run` starts no notifier without this, so it must name every option of `receivers_of`."""
        return bool(self.alertmanager or self.webhook or self.slack_url or self.alert_rule)

    @field_validator("dashboard_url", "alert_db")
    @classmethod
    def _check_shown_url(cls, url: str | None) -> str | None:
        # Everyone who gets an alert sees it, so it must hold no credentials.
        if url is not None and not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./~%-]*)?", url, re.ASCII):
            raise ValueError("give an http:// or https:// URL without a user, a password or a query")
        return url
