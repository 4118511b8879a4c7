"""Runs a module in a process that is set up as `laterank run` is, which must precede numpy's import.

python -m bench.speed.tuned MODULE ARGUMENT...
"""

import runpy
import sys

from laterank.runtime.process import tune_process

if __name__ == "__main__":
    tune_process("run")
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
