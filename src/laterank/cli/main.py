"""The `laterank` command: picks a subcommand, runs it, and turns failures into messages."""

import logging
import os
import sys
from collections.abc import Sequence

from laterank import __version__
from laterank.cli.commands import COMMANDS, load_command
from laterank.model.errors import BadInput, LaterankError
from laterank.runtime.process import tune_process


def _usage() -> str:
    rows = "\n".join(f"  {name:<11}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: laterank COMMAND [OPTIONS]\n\n"
        "Names the GPU that keeps a training job waiting.\n\n"
        f"commands:\n{rows}\n\n"
        "`laterank COMMAND --help` lists a command's options. Each is also a LATERANK_* variable,\n"
        "and a key in the TOML file that --config names."
    )


def _dispatch(arguments: Sequence[str]) -> int:
    if not arguments:
        print(_usage(), file=sys.stderr)
        return BadInput.exit_code
    name = arguments[0]
    if name in ("-h", "--help", "--version"):
        print(f"laterank {__version__}" if name == "--version" else _usage())
        return 0
    if name not in COMMANDS:
        raise BadInput(f"there is no command {name!r}. Choose from: {', '.join(COMMANDS)}.")

    try:
        from laterank.cli.option_sources import parse_command

        action, options = parse_command(name, load_command(name), arguments[1:], os.environ)
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
        logging.getLogger("laterank").setLevel(options.log_level.upper())
        return action.run(options)
    except ModuleNotFoundError as error:
        if not error.name or error.name.startswith("laterank"):
            raise
        raise BadInput(
            f"`laterank {name}` needs the Python module {error.name}, which is not installed. A node install "
            "needs all of deploy/node-requirements.txt, and runs only `tail`, `env` and `doctor`. For "
            "everything, run `pip install -c constraints.txt .` in laterank's source, without --no-deps."
        ) from None


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        tune_process("".join(sys.argv[1:2]))
    try:
        code = _dispatch(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()
    except LaterankError as error:
        print(f"laterank: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return code
