"""Finds where a host's name begins when other text is glued to its front, as in `sumgpu-a01:4711`."""

from typing import Any

# The state of a file that is shared by more processes than this starts afresh.
_MAX_PROCESSES = 2**17


class Hosts:
    """Learns the names from the lines that begin with them."""

    def __init__(self, own_host: str | None, state: dict[str, Any]) -> None:
        self._own_host = own_host.encode(errors="replace") if own_host else None
        # Processes as b"HOST:PID". Those seen only once may still be corrected.
        self.certain: set[bytes] = {name.encode() for name in state.get("certain", [])}
        self._latest: dict[bytes, bytes] = {
            pid.encode(): host.encode() for pid, host in state.get("latest", {}).items()
        }
        # For a certain process, the shorter ending of its name that began its last line.
        self._shorter_names: dict[bytes, bytes] = {
            process.encode(): host.encode() for process, host in state.get("doubts", {}).items()
        }
        self._names = {process.partition(b":")[0] for process in self.certain}

    def state(self) -> dict[str, Any]:
        if not self._latest:
            return {}
        return {
            "certain": sorted(process.decode() for process in self.certain),
            "latest": {pid.decode(): host.decode() for pid, host in self._latest.items()},
            "doubts": {process.decode(): host.decode() for process, host in self._shorter_names.items()},
        }

    def is_certain(self, process: bytes) -> bool:
        """Whether `resolve` would learn nothing from a line that begins with this HOST:PID."""
        return process in self.certain and process not in self._shorter_names

    def are_certain(self, processes: set[bytes]) -> bool:
        return processes <= self.certain and self._shorter_names.keys().isdisjoint(processes)

    def names_only_others(self, host: str) -> bool:
        return bool(self._names) and all(name.partition(b".")[0] != host.encode() for name in self._names)

    def resolve(self, word: bytes, pid: bytes, *, starts_line: bool) -> bytes | None:
        """The host that `word` ends with, or None if that is not known yet."""
        if word + b":" + pid in self.certain:
            self._shorter_names.pop(word + b":" + pid, None)
            return word
        latest = self._latest.get(pid)
        if word == self._own_host:
            return self._correct(latest, word, pid)
        if latest and word.endswith(latest):
            return self.learn(latest, pid, certain=True)
        endings = [word[start:] for start in range(len(word))]
        for host in endings:
            if host + b":" + pid in self.certain:
                return host
        if latest and latest.endswith(word) and latest + b":" + pid in self.certain:
            # If this happens once, another process wrote over the name's first letters. Twice in a row
            # means that those letters were glued on. Overwrites are common, so two far apart prove nothing.
            if starts_line:
                if self._shorter_names.get(latest + b":" + pid) == word:
                    return self._correct(latest, word, pid)
                self._shorter_names[latest + b":" + pid] = word
            return latest
        known = next((host for host in endings if host in self._names), None)
        if known == word or (known and not starts_line):
            return self.learn(known, pid, certain=True)
        if self._own_host and word.endswith(self._own_host):
            # This host with text glued on, or another whose name ends alike: later lines will tell.
            return None
        # NCCL cuts its name at the first dot, so a dot means that text was glued on.
        return (
            self.learn(word, pid, certain=False) if starts_line and not known and b"." not in word else None
        )

    def _correct(self, latest: bytes | None, host: bytes, pid: bytes) -> bytes:
        """Learns the name, in place of the process's latest one if that only had text glued to it."""
        if latest and latest.endswith(host) and (mistaken := latest + b":" + pid) in self.certain:
            self.certain.remove(mistaken)
            self._shorter_names.pop(mistaken, None)
            self._names = {process.partition(b":")[0] for process in self.certain}
        return self.learn(host, pid, certain=True)

    def learn(self, host: bytes, pid: bytes, *, certain: bool) -> bytes:
        if len(self.certain) + len(self._latest) > 2 * _MAX_PROCESSES:
            self.certain, self._latest, self._shorter_names, self._names = set(), {}, {}, set()
        self._latest[pid] = host
        if certain:
            self.certain.add(host + b":" + pid)
            self._names.add(host)
        return host


def likeliest_host(word: bytes, others: list[bytes]) -> bytes:
    """The host in `word` when no line has begun with it: the shortest of its endings that was seen alone."""
    shortest = min((other for other in others if word.endswith(other)), key=len)
    # A dotted word that repeats is a full name. Seen once, it is the end of a sentence followed by a name.
    return shortest if others.count(shortest) > 1 else shortest.rpartition(b".")[2] or shortest
