"""Reads the files under deploy/."""

import os
import shutil
import subprocess

import yaml

from tests.support.data import ROOT, missing

DEPLOY = ROOT / "deploy"
COMPOSE_SECRETS = {
    name: f"test-value-of-{name}"
    for name in ("CLICKHOUSE_PASSWORD", "CLICKHOUSE_READER_PASSWORD", "GRAFANA_PASSWORD", "LATERANK_TOKEN")
}


def program(name):
    return shutil.which(name) or missing(f"{name} is not installed")


def compose_config(variables):
    """Needs no Docker engine."""
    if (
        shutil.which("docker")
        and subprocess.run(["docker", "compose", "version"], capture_output=True).returncode == 0
    ):
        compose = ["docker", "compose"]
    else:
        compose = [program("docker-compose")]
    command = [*compose, "--file", DEPLOY / "compose.yaml", "config", "--format", "json"]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def manifests():
    paths = sorted(path for path in (DEPLOY / "kubernetes").iterdir() if path.name != "kustomization.yaml")
    return [manifest for path in paths for manifest in yaml.safe_load_all(path.read_text())]


def workloads():
    """Each one's kind, and the spec of its pods."""
    return [
        (manifest["kind"], manifest["spec"]["template"]["spec"])
        for manifest in manifests()
        if "template" in manifest.get("spec", {})
    ]
