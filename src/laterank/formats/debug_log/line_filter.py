"""Picks NCCL's messages, and reports of hangs and deaths, out of a line, each as a line of its own."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby, repeat, takewhile
from typing import Any, NamedTuple

from stringzilla import contains

from laterank.formats.debug_log import call_filter, grammar
from laterank.formats.debug_log.call_filter import CallShape
from laterank.formats.debug_log.glued_hosts import Hosts, likeliest_host
from laterank.formats.debug_log.grammar import CALL, CALL_END, HOST, STAMP
from laterank.formats.filtered import Collector, Place
from laterank.formats.job_output.report_finder import EntryJoiner, find_reports
from laterank.formats.job_output.wordings import MARKERS
from laterank.formats.limits import MAX_PID, MAX_WARNING_BYTES
from laterank.formats.prefixes import LAUNCHERS, Unwrapped, unnamed
from laterank.formats.protocol import LineFilter

# A warning names its source, which for plugins is a C++ signature.
# Patched builds put `func, line` or `func(), file.cc:434` before any message.
_PREFIX = re.compile(
    rb":(?P<pid>\d{1,10}+):(?P<tid>\d{1,10}+) (?:NCCL CALL |\[(?P<device>-?\d{1,9}+)\] "
    rb"(?:|[\w:~]++(?:\(\))?,? (?:[\w./+-]++:)?\d++ |[\w./+-]++:\d++ (?:\(?\w++\)? )?|\d++\.\d++ \w++:\d++ "
    rb"|[^\[\]]{1,200}?:\d++ (?:\([^\[\]]{1,99}\) )?(?=NCCL W))"
    rb"NCCL (?P<level>INFO|WARN|TRACE) )"
)
# A message that has its line to itself, with no timestamp or that of `laterank env`.
_LONE_MESSAGE = re.compile(
    rb"(?:(?P<stamp>\d{10}\.\d{6})_)?+(?!\d{10})(?P<head>(?P<process>[\w-]{1,255}+:(?P<pid>\d{1,10}+))"
    rb":\d{1,10}+ \[-?\d{1,9}+\] NCCL INFO )(?P<body>[ !#-z|]*+)\n"
)
# A call, which has its own shortcut, or a sign that other output is glued to the message.
_NOT_LONE = re.compile(rb": opCount |NCCL|\[repeated |\]<std")
_LAUNCHERS = re.compile(LAUNCHERS)
_STAMPED = re.compile(rb"(?<!\d)(%s)(%s)\Z" % (unnamed(STAMP), HOST))
_WORD = re.compile(HOST)
_MAX_LEAD_BYTES = 320
# Mostly only a host's name stands before NCCL's prefix, and need not be searched.
_SHORTEST_REPORT_BYTES = 15

_VALUE = rb"(?:0x[0-9a-f]++|\(nil\)|-?[0-9a-f]++)(?![^ ])"
_KNOWN_KEYS = rb"(?:opCount|sendbuff|recvbuff|count|datatype|op|root|comm|stream|task|globalrank) "
_UNKNOWN_PAIR = re.compile(rb" (?!%s)[A-Za-z]++ %s" % (_KNOWN_KEYS, _VALUE))
_CALL = re.compile(rb"(%s)(?:%s *+(?P<whole>\Z))?" % (unnamed(CALL), CALL_END))
_FIXED_END = re.compile(b"|".join(map(unnamed, grammar.FIXED_END.values())))
_OPEN_END = re.compile(b"|".join(map(unnamed, grammar.OPEN_END.values())))
_VERSION = re.compile(unnamed(grammar.FIXED_END["version"]))
# The job chooses a communicator's name, and a plugin a network's. They are free text, and stay on the node.
_COMM_NAME = re.compile(rb"(?<=init commName: ).*(?=commHash: )", re.DOTALL)
_ODD_NETWORK = re.compile(rb"(?<=NET/)(?!(?:%s)/)[^/]*+(?=/\d)" % grammar.NETWORK)
_WARNING_END = re.compile(b"|".join(grammar.WARNING_ENDS))
_USEFUL = re.compile(
    rb"\w++: opCount |(?:ncclComm\w++ )?comm 0x\w++ rank \d++ n[rR]anks|Channel \d[\d/]*+ :|Trees \["
)
_FRAGMENT = re.compile(
    rb"opCount\W{1,3}[0-9a-f]++\W{1,3}sendbuff\W| \[nranks=\d++\] stream |\d\]? NCCL (?:INFO|WARN) "
)
# A log that was copied from a web page or a chat has no-break and other wide spaces.
_ODD_SPACE = re.compile(rb"\xc2\xa0|\xe2\x80[\x80-\x8a\xaf]")
_REPEATED = re.compile(rb"\[repeated \d++x across cluster\]")

# After so many messages of a process, stop waiting for one that begins a line.
_MAX_HELD = 8
_MAX_HELD_PROCESSES = 4096

_TORN = "the NCCL message is cut short, or other output is mixed into it; set NCCL_DEBUG_FILE with %h and %p"
_MERGED = "Ray merged similar lines of other processes into this one; set RAY_DEDUP_LOGS=0"


class _Message(NamedTuple):
    """What stands before and after the host's name. `rest` is empty for a message that is not shipped."""

    container_time: bytes
    stamp: bytes
    word: bytes
    rest: bytes
    place: Place


class DebugLogFilter(LineFilter):
    def __init__(self, own_host: str | None, state: dict[str, Any]) -> None:
        self._own_host = own_host
        self._hosts = Hosts(own_host, state.get("hosts", {}))
        self._entries = EntryJoiner(state.get("entries", {}))
        self._held: dict[bytes, list[_Message]] = {
            pid.encode(): [_Message._make([*map(str.encode, texts), Place(*at)]) for *texts, at in messages]
            for pid, messages in state.get("held", {}).items()
        }

    def state(self) -> dict[str, Any]:
        held = {
            pid.decode(): [
                [*(text.decode() for text in message[:4]), list(message.place)] for message in messages
            ]
            for pid, messages in self._held.items()
        }
        return {"hosts": self._hosts.state(), "held": held, "entries": self._entries.state()}

    def take_block(self, block: bytes, place: Place, out: Collector) -> int:
        if lone := _LONE_MESSAGE.fullmatch(block):
            return int(self._take_lone(lone, place, out))
        process, lines = call_filter.sole_caller(block)
        if not (lines and self._hosts.is_certain(process)):
            return 0
        if self._is_own(process):
            out.writers.add(_writer(process))
            out.keep("debug", block, place, lines)
        return lines

    def _take_lone(self, line: re.Match[bytes], place: Place, out: Collector) -> bool:
        """A shortcut for most INIT lines, with the result of `take_line`. False leaves the line to that."""
        stamp, head, process, pid, body = line.groups()
        if not self._hosts.is_certain(process) or pid in self._held or _NOT_LONE.search(body):
            return False
        message = _known_message(body.rstrip(), ends_line=True)
        if message is None or (b"Rank " in body and _may_hold_report(body)):
            return False
        if self._is_own(process):
            out.writers.add(_writer(process))
            if message:
                out.keep("debug", b"%s%s%s\n" % (stamp + b" " if stamp else b"", head, message), place)
        return True

    def label_lines(self, block: bytes) -> Sequence[object]:
        return call_filter.shapes_of(block) if b" NCCL " in block else ()

    def take_labelled(
        self, block: bytes, start: int, labels: list[CallShape], place: Place, out: Collector
    ) -> Place:
        """Takes the calls up to the first whose process is not yet known."""
        if not self._hosts.is_certain(block[start : start + labels[0].size_bytes][labels[0].process]):
            return place
        processes, shapes = call_filter.processes_of(block, start, labels), labels
        if not self._hosts.are_certain(distinct := set(processes)):
            processes = tuple(takewhile(self._hosts.is_certain, processes))
            shapes, distinct = labels[: len(processes)], set(processes)
        own = set(filter(self._is_own, distinct)) if self._own_host is not None else distinct
        if not own <= out.writer_names:
            out.writers.update(map(_writer, own - out.writer_names))
            out.writer_names |= own
        runs, kinds = [(True, len(shapes))], set(shapes)
        if len(own) < len(distinct) or any(shape.is_echo for shape in kinds):
            wanted = (
                each in own and not shape.is_echo for each, shape in zip(processes, shapes, strict=True)
            )
            runs = [(is_wanted, len(list(run))) for is_wanted, run in groupby(wanted)]
        taken = 0
        for is_wanted, count in runs:
            run = shapes[taken : taken + count]
            if is_wanted:
                out.keep("debug", text := call_filter.text_to_ship(block, start, run, kinds), place, count)
            size_bytes = len(text) if is_wanted else call_filter.size_of(run)
            place, start, taken = place.after(size_bytes, count), start + size_bytes, taken + count
        return place

    def _is_own(self, process: bytes) -> bool:
        return self._own_host in (None, _writer(process)[0])

    def take_line(self, line: Unwrapped, place: Place, out: Collector) -> int:
        text = line.text if line.text.isascii() else _ODD_SPACE.sub(b" ", line.text)
        prefixes = list(_PREFIX.finditer(text))
        launchers = _LAUNCHERS.match(text)
        assert launchers  # It matches the empty text too.
        if time := line.time or launchers[1] or b"":
            time += b" "
        ends = [*(prefix.start() for prefix in prefixes), len(text)]
        index = self._take_bare(text, ends[0], time, place, out)
        start = launchers.end()
        for prefix, end in zip(prefixes, ends[1:], strict=True):
            lead = text[max(start, prefix.start() - _MAX_LEAD_BYTES) : prefix.start()]
            stamp, word, clean = _split_lead(lead)
            starts_line = clean and prefix is prefixes[0] and prefix.start() - start <= _MAX_LEAD_BYTES
            start = prefix.end()
            here, index = place.later(index), index + 1
            rest = _useful_part(prefix, text[start:end], ends_line=end == len(text))
            if rest is None or not word or int(prefix["pid"]) > MAX_PID:
                self.refuse(here, _TORN, out)
            if word and int(prefix["pid"]) <= MAX_PID:
                message = _Message(time, stamp, word, rest or b"", here)
                self._attribute(message, prefix["pid"], starts_line, prefix["level"] == b"WARN", out)
        if prefixes and _REPEATED.search(text):
            self.refuse(place.later(index), _MERGED, out)
            index += 1
        return index

    def finish(self, out: Collector) -> None:
        for pid in list(self._held):
            self._release(pid, [], out)

    def refuse(self, place: Place, reason: str, out: Collector) -> None:
        if not self._is_foreign():
            out.refuse(place, reason)

    def _is_foreign(self) -> bool:
        """Whether the file names only other hosts, whose agents then ship the text that names no host."""
        return self._own_host is not None and self._hosts.names_only_others(self._own_host)

    def _take_bare(self, line: bytes, end: int, time: bytes, place: Place, out: Collector) -> int:
        """Takes the messages that have no NCCL prefix, and returns their count. Prefixes start at `end`."""
        text = line[:end]
        found = []
        if len(text) >= _SHORTEST_REPORT_BYTES and _may_hold_report(text):
            found += [report.text for report in find_reports(self._entries.take(text) or text)]
        # NCCL's own text is read with its prefix. Only the watchdog's can be told apart after that.
        if line.find(b"Rank ", end) >= 0 and _may_hold_report(line[end:]):
            found += [report.text for report in find_reports(line[end:]) if "group_rank" in report.fields]
        found += _VERSION.findall(text)
        if not self._is_foreign():
            for index, message in enumerate(found):
                out.keep("debug", time + message + b"\n", place.later(index))
        if _FRAGMENT.search(text) or (not found and b"Watchdog caught collective" in line):
            self.refuse(place.later(len(found)), _TORN, out)
            return len(found) + 1
        return len(found)

    def _attribute(
        self, message: _Message, pid: bytes, starts_line: bool, urgent: bool, out: Collector
    ) -> None:
        host = self._hosts.resolve(message.word, pid, starts_line=starts_line)
        if host is not None:
            if pid in self._held:
                self._release(pid, [host], out)
            self._ship(message, host, pid, out)
            return
        held = self._held.setdefault(pid, [])
        held.append(message)
        # A warning may be the last thing that a process writes.
        if urgent or len(held) == _MAX_HELD or len(self._held) > _MAX_HELD_PROCESSES:
            self._release(pid, [message.word] if starts_line else [], out)

    def _release(self, pid: bytes, sure: list[bytes], out: Collector) -> None:
        held = self._held.pop(pid)
        words = [message.word for message in held] + sure
        for message in held:
            host = self._hosts.learn(likeliest_host(message.word, words), pid, certain=False)
            self._ship(message, host, pid, out)

    def _ship(self, message: _Message, name: bytes, pid: bytes, out: Collector) -> None:
        host = name.strip(b".").partition(b".")[0] or name
        if self._own_host in (None, host.decode()):
            out.writers.add((host.decode(), int(pid)))
            if message.rest:
                # With other text after it, a timestamp is that text's and not NCCL's.
                stamp = message.stamp if message.stamp and message.word == name else message.container_time
                out.keep("debug", stamp + host + message.rest, message.place)


def _may_hold_report(text: bytes) -> bool:
    return any(map(contains, repeat(text), MARKERS))


@lru_cache(1 << 14)
def _writer(process: bytes) -> tuple[str, int]:
    host, _, pid = process.partition(b":")
    return host.decode(), int(pid)


def _split_lead(lead: bytes) -> tuple[bytes, bytes, bool]:
    """The timestamp, the word that ends in the host's name, and whether nothing else stands before them."""
    if _WORD.fullmatch(lead) and not lead[:10].isdigit():
        return b"", lead, True
    if stamped := _STAMPED.search(lead):
        # Whatever precedes it, a timestamp shows where the name begins.
        return stamped[1].rstrip(b" _") + b" ", stamped[2], True
    backwards = _WORD.match(lead[::-1])
    word = backwards[0][::-1] if backwards else b""
    # pdsh and DeepSpeed put the same name first.
    return b"", word, lead == word or lead.partition(b":")[0].partition(b".")[0] == word


def _useful_part(prefix: re.Match[bytes], body: bytes, *, ends_line: bool) -> bytes | None:
    """The line to ship, from the colon after the host. Empty if it is unused, and None if damaged."""
    level = prefix["level"]
    if b"[repeated " in body and (repeated := _REPEATED.search(body)):
        body = body[: repeated.start()]
    if level == b"WARN":
        # The last word of an interrupted warning is the next message's host.
        text = (body if ends_line else body.rpartition(b" ")[0])[:MAX_WARNING_BYTES]
        if end := _WARNING_END.search(text):
            text = text[: end.end()]
        message: bytes | None = text.decode(errors="replace").strip().encode()
    elif level == b"INFO":
        message = _known_message(body.rstrip(), ends_line=ends_line)
    else:
        message = b""
    return message and b":%s:%s [%s] NCCL %s %s\n" % (*prefix.group("pid", "tid", "device"), level, message)


def _known_message(body: bytes, *, ends_line: bool) -> bytes | None:
    if b": opCount " in body:
        call = _CALL.match(body)
        if not call or call["whole"] is None:
            call = _CALL.match(_UNKNOWN_PAIR.sub(b"", body))
        if call and call["rank"] and ends_line:
            return call[0]
        if call:
            return call[1]
    if closed := _FIXED_END.match(body):
        return _COMM_NAME.sub(b"", closed[0])
    if ends_line and _OPEN_END.fullmatch(body):
        return _ODD_NETWORK.sub(b"other", body)
    return None if not ends_line or _USEFUL.match(body) or _FRAGMENT.search(body) else b""
