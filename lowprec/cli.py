"""The ``lowprec`` command. A subcommand's module is imported only when it is run."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from lowprec import __version__

_COMMANDS = {
    "bench": ("lowprec.bench.command", "compare collision methods and precisions on your data"),
    "plan": ("lowprec.plan.command", "work out the shards and the memory of tables"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="lowprec",
        description="Train embedding tables in 16, 8 or 4 bits, with stochastic rounding and no collisions.",
        epilog="`lowprec COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"lowprec {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    module, _ = _COMMANDS[parser.parse_args(arguments[:1]).command]
    try:
        return int(importlib.import_module(module).main(arguments[1:]))
    except KeyboardInterrupt:
        print("lowprec: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # Python flushes again at exit, and would complain a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
