"""`laterank report`: files to keep, plot or attach to a ticket."""

from laterank.options import Action
from laterank.report.options import ReportOptions


def run(options: ReportOptions) -> int:
    from laterank.report.targets import write_reports

    for line in write_reports(options):
        print(line, flush=True)
    return 0


COMMAND = Action(ReportOptions, run)
