"""The `ringattn` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
from collections.abc import Sequence

from ringattn.cli import check, fit, kernels, plan


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ringattn", description="Context-parallel attention for PyTorch.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in {"check": check, "fit": fit, "kernels": kernels, "plan": plan}.items():
        own = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        own.set_defaults(run=command.run, refuse=own.error)
        command.add_arguments(own)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except ValueError as error:
        return arguments.refuse(str(error))
