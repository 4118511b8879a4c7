"""`laterank stream`: one Faust worker."""

from laterank.options import Action
from laterank.service import Monitor, exit_soon_after, stop_event
from laterank.stream.worker.options import StreamOptions


def run(options: StreamOptions) -> int:
    stop = stop_event()
    with exit_soon_after(stop), Monitor("stream", options) as monitor:
        from laterank.stream.worker.app import run_worker

        run_worker(options, monitor, stop)
    return 0


COMMAND = Action(StreamOptions, run)
