"""The command line."""

import argparse
import os
import sys
from collections.abc import Sequence

from ._job import run_job
from ._outcome import ExitCode, JobError


def main(argv: Sequence[str] | None = None) -> int:
    """Run ``platoon-launcher`` and return its exit code."""
    size, command = _parse(argv)
    try:
        run_job(size, command)
    except JobError as error:
        print(f"platoon-launcher: {error}", file=sys.stderr)
        return error.code
    except OSError as error:
        print(f"platoon-launcher: {error}", file=sys.stderr)
        return ExitCode.OS_ERROR_OR_INTERRUPT
    return ExitCode.SUCCESS


def _parse(argv: Sequence[str] | None) -> tuple[int, list[str]]:
    parser = argparse.ArgumentParser(
        prog="platoon-launcher",
        usage="%(prog)s -n N script.py [args ...]",
        description="Run a Python script on N ranks, through the MPI at hand.",
        epilog="Exit codes: 0 success, 1 a rank failed, 2 bad arguments, "
        "3 an OS error or an interrupt, 4 another launch error.",
    )
    parser.add_argument("-n", type=_rank_count, required=True, help="the number of ranks")
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="script.py [args ...]",
        help="the script, and arguments that reach it untouched",
    )
    args = parser.parse_args(argv)
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        parser.error("name the script to run")
    if not os.path.isfile(command[0]):
        parser.error(f"there is no script {command[0]!r}")
    return args.n, command


def _rank_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, not {text!r}")
    return int(text)
