"""What paths, pod names and cgroups say about the job that a file belongs to."""

import os
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePosixPath

from laterank.formats.inspector.record_format import FILE_NAME, FOLDER_NAME, FOLDER_WITHOUT_JOB
from laterank.formats.limits import MAX_NAME_CHARS

# Each read of a file asks about its path again.
_REMEMBERED_PATHS = 1 << 13
_SLURM_OUTPUT = re.compile(r"slurm-(\d+(?:_\d+)?)\.(?:out|err)\b")
# A container's log, or a file in the folder that deploy/kubernetes-workload gives a pod.
_POD_LOG = re.compile(r"/pods/([a-z0-9-]+)_([a-z0-9.-]+)_([0-9a-f-]+)/(?:[^/]+/\d+\.log)?[^/]*$")
_CONTAINER_LOG = re.compile(r"/containers/([a-z0-9.-]+)_([a-z0-9-]+)_[a-z0-9-]+-[0-9a-f]{64}\.log$")
# From 26.05 Slurm names a job's cgroup by its SLUID, which its commands accept in place of the id.
_SLURM_CGROUP = re.compile(r"slurm.*?/(?:job_(\d+)|(s[0-9A-Z]{13}))(?:/|$)", re.MULTILINE)
# Kubernetes draws its random suffixes from these characters.
_RANDOM = "[bcdfghjklmnpqrstvwxz2456789]"
_ROLE = "(?:master|worker|launcher|chief|leader|head|node|trainer)s?"
# What controllers append to a workload's name to name its pods, most specific first.
_POD_SUFFIXES = [
    re.compile(f"-{suffix}$")
    for suffix in (
        rf"{_ROLE}(?:-\d+){{0,2}}(?:-{_RANDOM}{{5}})?",  # Kubeflow, Volcano, KubeRay
        rf"[a-z0-9]+-\d+-\d+-{_RANDOM}{{5}}",  # JobSet
        rf"{_RANDOM}{{8,10}}-{_RANDOM}{{5}}",  # Deployment
        rf"(?:\d+-)?{_RANDOM}{{5}}",  # Job
        r"\d+",  # StatefulSet
    )
]


@dataclass(frozen=True)
class Pod:
    namespace: str
    name: str
    uid: str | None


def as_utf8(path: str) -> str:
    """File names need not be UTF-8, and frames must be."""
    return os.fsencode(path).decode(errors="backslashreplace")


def short_host(name: str) -> str:
    return name.partition(".")[0]


@lru_cache(_REMEMBERED_PATHS)
def pod_of(path: str) -> Pod | None:
    """The pod that wrote this file, by the kubelet's two layouts."""
    if match := _POD_LOG.search(path):
        return Pod(match[1], match[2], match[3])
    if match := _CONTAINER_LOG.search(path):
        return Pod(match[2], match[1], None)
    return None


def workload_of(pod_name: str) -> str:
    return next((suffix.sub("", pod_name) for suffix in _POD_SUFFIXES if suffix.search(pod_name)), pod_name)


@lru_cache(_REMEMBERED_PATHS)
def host_in_file_name(path: str) -> str | None:
    """The host that Inspector named its file after."""
    return match[1] if (match := FILE_NAME.fullmatch(path.rpartition("/")[2])) else None


def job_in_path(path: str, pattern: str | None) -> str | None:
    """The job that the path names explicitly."""
    if pattern and (match := re.search(pattern, path)) and match[1]:
        return match[1][:MAX_NAME_CHARS]
    for folder in _folder_names(path):
        if match := FOLDER_NAME.fullmatch(folder):
            return match[1]
    if match := _SLURM_OUTPUT.match(PurePosixPath(path).name):
        return match[1]
    pod = pod_of(path)
    return workload_of(pod.name) if pod else None


def job_in_cgroup(cgroup: str, host: str) -> str | None:
    """The job of a process, given its /proc/PID/cgroup and the host name that it logs."""
    if match := _SLURM_CGROUP.search(cgroup):
        return match[1] or match[2]
    return workload_of(host) if "kubepods" in cgroup else None


def job_of_folder(path: str) -> str:
    return next(iter(_folder_names(path)), "root")


def _folder_names(path: str) -> list[str]:
    """The folders above the file that could name a job, innermost first."""
    return [each.name for each in PurePosixPath(path).parents if each.name not in ("", FOLDER_WITHOUT_JOB)]
