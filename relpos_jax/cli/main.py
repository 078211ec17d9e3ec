"""Parses the command line, and turns a user's mistake into one message and status 2."""

import argparse
import logging
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from absl.flags import argparse_flags

from relpos_jax.cli import commands
from relpos_jax.distributed import Terminated
from relpos_jax.errors import RelposError, unknown


def make_parser() -> argparse.ArgumentParser:
    parser = argparse_flags.ArgumentParser(
        prog="relpos", description="Train and compare relative position encodings.", inherited_absl_flags=None
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, *, config: bool = False, cluster: bool = False) -> argparse.ArgumentParser:
        function = commands.COMMANDS[name]
        sub = subparsers.add_parser(name, help=function.__doc__, description=function.__doc__, allow_abbrev=False)
        sub.set_defaults(run=function, config=None, coordinator=None, num_processes=None, process_id=None)
        sub.set_defaults(detect_cluster=False)
        if config:
            sub.add_argument("--config", metavar="FILE", help="a TOML file of settings, or the name quick")
        sub.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="one setting; repeatable")
        if cluster:
            hosts = sub.add_argument_group("several hosts")
            hosts.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
            hosts.add_argument("--num-processes", type=int, metavar="N")
            hosts.add_argument("--process-id", type=int, metavar="I")
            hosts.add_argument("--detect-cluster", action="store_true", help="let JAX find a TPU pod or Slurm job")
        return sub

    study = command("study", config=True, cluster=True)
    study.add_argument("--workdir", default="runs/study", metavar="DIR", help="default: %(default)s")
    study.add_argument("--shard", default="0/1", metavar="I/N", help="do only part I of N, counting from 0")
    train, evaluate = command("train", config=True, cluster=True), command("eval", cluster=True)
    generate, export = command("generate"), command("export")
    export.add_argument("--output", required=True, metavar="DIR", help="a new folder")
    export.add_argument("--checkpoint", choices=["newest", "best"], help="default: newest")
    train.add_argument("--workdir", required=True, metavar="DIR", help="the run's folder")
    for sub in (evaluate, generate, export):
        sub.add_argument("--workdir", metavar="DIR", help="the run's folder; optional with --set init_from=MODEL")
    generate.add_argument("--prompt", required=True, metavar="TEXT")
    generate.add_argument("--tokens", type=int, default=200, metavar="N", help="the most to add (default: 200)")
    generate.add_argument("--temperature", type=float, default=1.0, metavar="T", help="0 is greedy (default: 1)")
    generate.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    generate.add_argument("--top-p", type=float, default=1.0, metavar="P", help="of those, the fewest that add up to P")
    generate.add_argument("--window", type=int, metavar="N", help="the most keys seen (default: all it can use)")
    generate.add_argument("--seed", type=int, default=0)
    tokenize = command("tokenize", config=True)
    tokenize.add_argument("--output", required=True, metavar="DIR", help="a new folder, on a disk or in a bucket")
    tokenize.add_argument("--shard-tokens", type=int, default=100_000_000, metavar="N", help="default: %(default)s")
    bench = command("bench", config=True)
    bench.add_argument("--output", default="bench.json", metavar="FILE", help="default: %(default)s")
    return parser


def main(argv: Sequence[str] | None = None) -> NoReturn:
    argv = sys.argv[1:] if argv is None else argv
    try:
        if argv and not argv[0].startswith("-") and argv[0] not in commands.COMMANDS:
            raise unknown("command", argv[0], commands.COMMANDS)
        arguments = make_parser().parse_args(argv)
        _set_up_logging()
        arguments.run(arguments)
    except Terminated as stop:
        _exit(128 + signal.SIGTERM, str(stop))
    except KeyboardInterrupt as stop:
        _exit(128 + signal.SIGINT, str(stop) or "Interrupted.")
    except (RelposError, OSError) as error:
        _exit(2, f"error: {error}")
    sys.exit(0)


def _exit(status: int, message: str) -> NoReturn:
    print(f"relpos: {message}", file=sys.stderr)
    sys.exit(status)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def _set_up_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("relpos_jax")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    # These log a traceback for each failure that they also raise, and those get a message of our own.
    for name in ("absl", "asyncio", "fsspec", "gcsfs"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    sys.unraisablehook = _report_unraisable


def _report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    # When a save fails, Orbax closes its event loop, and each of TensorStore's unfinished writes raises for that.
    if unraisable.exc_type is not RuntimeError:
        sys.__unraisablehook__(unraisable)
