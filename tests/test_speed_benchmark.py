"""The speed benchmark's scripts still run, and count the same records. Nothing is timed here."""

import json

from bench import costs
from bench.live import JOB_REGEX
from bench.speed import inputs, one_process


def test_the_yardstick_run_and_the_stages_take_the_same_files(tmp_path):
    files = inputs.write(tmp_path / "files", inputs.tiny_jobs(2))
    assert int(one_process.yardstick(files).output) == files.records > 0
    assert one_process.run(files)[1] > 0
    stages = costs.measure(
        "bench.speed.tuned", "bench.speed.stages", files.folder, tmp_path / "db", JOB_REGEX
    )
    assert json.loads(stages.output).keys() >= {"decode", "judge", "store"}
