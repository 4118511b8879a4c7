import json
import os
import pickle
from collections import OrderedDict

import pytest

from laterank.formats.flight_recorder.dump_format import FlightRecorder
from tests.support.formats import read
from tests.support.hangs import dump, entry, reduced

FRAMES = [{"name": "secret", "filename": "/home/secret/" + "a" * 300, "line": 1}]
DUMP = dump(
    [
        entry(1, frames=FRAMES),
        entry(7, "nccl:_all_gather_base secret", "5", "scheduled", thread_name="secret"),
    ],
    {"0": range(8), "5": [1, 3, 5, 7]},
)


def summary(document, **keywords):
    out = reduced(document, **keywords)
    assert out.refusals == []
    return json.loads(out.pieces[0].text)


def reason(document, **keywords):
    out = reduced(document, **keywords)
    assert not out.pieces
    return out.refusals[0][1]


def test_a_dump_is_reduced_to_where_its_rank_stands():
    found = summary(DUMP)
    assert (found["rank"], found["entries"], found["unfinished"], found["complete"]) == (3, 2, 1, True)
    assert found["groups"] == {
        "0": {"ranks": [[0, 8, 1]], "enqueued": 1, "completed": 1},
        "5": {"ranks": [[1, 8, 2]], "enqueued": 7, "completed": 6},
    }
    call = {"group": "5", "op": "AllGather", "seq": 7, "elements": 8, "dtype": "Float"}
    assert found["waits"] == [call | {"started": False}]
    assert "secret" not in json.dumps(found)


@pytest.mark.parametrize(
    "document",
    [
        *(pickle.dumps(DUMP, protocol) for protocol in (3, 4, 5)),
        json.dumps(DUMP, sort_keys=True).encode(),
        json.dumps(DUMP, indent=2).replace("\n", "\r\n").encode(),
    ],
)
def test_every_way_of_saving_gives_the_same(document):
    assert FlightRecorder().is_document("rank3", document[:1024])
    assert summary(document) == summary(DUMP)


@pytest.mark.parametrize(
    "name", ["_dump_12", "a/7/nccl_trace_rank_12.pkl.gz", "rank12.json", "t_12 (1).json"]
)
def test_the_rank_is_the_end_of_the_files_name(name):
    assert summary(DUMP, path=name)["rank"] == 12


def test_a_dump_whose_name_has_no_rank_is_refused():
    assert "must end in the rank" in reason(DUMP, path="dump.pkl")


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_that_names_a_class_or_function_is_refused_and_not_run(tmp_path, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for value in (MakesAFolder(), OrderedDict()):
        document = pickle.dumps(value, protocol)
        assert FlightRecorder().is_document("nccl_trace_rank_0", document)
        assert "names a class or function" in reason(document)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "document",
    [
        pytest.param(b"\x80\x02Nr\xff\xff\xff\x7f.", id="a memo of 2^31 objects"),
        pytest.param(
            b"\x80\x02}K\x01" + b"q\x00h\x00\x86" * 200 + b"Ns.", id="a key that is hashed 2^200 times"
        ),
        pytest.param(b"\x80\x02}N" + b"\x85" * 10**6 + b"Ns.", id="a key that overflows the stack"),
    ],
)
def test_a_pickle_cannot_take_unbounded_memory_or_time(document):
    assert "more memory or time" in reason(document)
    assert summary(DUMP)["rank"] == 3


def test_damage_is_named():
    whole = pickle.dumps(DUMP, 2)
    assert "cut short" in reason(whole[:-20]) and "cut short" in reason(json.dumps(DUMP).encode()[:-20])
    assert "not of the type" in reason(DUMP | {"entries": [entry(1) | {"collective_seq_id": 2**64}]})
    assert "not a Flight Recorder dump" in reason([entry(1)])


@pytest.mark.parametrize(
    "text",
    [
        f"```json\n{json.dumps(DUMP, indent=2)}\n```",
        f"rank 3: {json.dumps(DUMP)}",
        repr(DUMP),
        json.dumps(json.dumps(DUMP)),
    ],
    ids=["in a fence", "after a title", "as Python prints it", "quoted"],
)
def test_a_dump_among_other_text_is_refused_once(text):
    rejects = read(*(line + b"\n" for line in text.encode().splitlines()))["rejects"]
    assert ["nothing around it" in each["reason"] for each in rejects] == [True]
    assert not read(b'checking for pg_config: yes\nconfig = dump["pg_config"]\n')["rejects"]


def test_other_json_and_pickles_are_not_taken_for_dumps():
    for name, head in (("config.json", b'{"version": 1}'), ("shard_3.pkl", pickle.dumps({"tokens": [1]}))):
        assert not FlightRecorder().is_document(name, head)
