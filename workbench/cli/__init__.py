"""The ``workbench`` command. Subcommands import their dependencies lazily, so that ``--help`` is fast."""

import argparse
import atexit
import gc
import sys
from collections.abc import Sequence

from workbench.cli import doctor, lab, recommend, report, sweep, tune

EXIT_INTERRUPTED = 130
COMMANDS = lab, sweep, recommend, report, tune, doctor


def main(arguments: Sequence[str] | None = None) -> int:
    options = _build_parser().parse_args(arguments)
    if arguments is None:
        # Running as the main program. Cyclic GC over torch's and matplotlib's objects costs 10% of a sweep.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    try:
        options.run(options)
    except (ValueError, OSError, ImportError) as error:  # an ImportError names the extra to install
        print(f"workbench: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    return 0


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="workbench",
        description="Which format, bit width and group size suit these tensors, and how fast they run.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        subparser = commands.add_parser(command.__name__.rpartition(".")[2], help=command.__doc__)
        subparser.set_defaults(run=command.run)
        command.add_arguments(subparser)
    return parser
