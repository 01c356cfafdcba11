"""Times ringattn beside its peers.

Run alone, it plays one rank at a time on an emulated link (see link.py for what that leaves out),
which on a GPU needs CuPy. Under torchrun it times real ranks. From the repository's root:

    python -m scripts.benchmark dense packs --json results.json
    torchrun --nproc-per-node 8 -m scripts.benchmark dense
    python -m scripts.benchmark tables --json results.json
    python -m scripts.benchmark plot --json results.json --picture dense.png
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from .cell import ON_GPU
from .kernels import has_flash_attn_4
from .link import PRIORITIES
from .measure import Effort
from .plot import plot
from .ranks import REAL, REAL_RANK, real_group
from .report import section
from .suites import SUITES, Options

READERS = ("tables", "plot")  # commands that read results and measure nothing


def length(text: str) -> int:
    return int(text[:-1]) * 1024 if text.upper().endswith("K") else int(text)


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m scripts.benchmark",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:9} {suite.__doc__}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,  # an option that is not given is left to each suite
    )
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("commands", nargs="+", choices=[*SUITES, *READERS], metavar="SUITE", help="or tables, or plot")
    add("--json", type=Path, default=None, help="results: rewritten after every row, read by tables and plot")
    add("--picture", type=Path, default=Path("benchmark.png"), help="what plot writes")
    add(
        "--lengths", nargs="+", type=length, help="whole sequences, such as 32K (for memory: a rank's tokens)"
    )
    add("--links", nargs="+", type=float, help="GB/s")
    add("--priority", choices=PRIORITIES, help="of the streams that transfers run on; default: high")
    add("--worlds", nargs="+", type=int, help="numbers of ranks")
    add("--ranks", nargs="+", type=int, help="the ranks to play; -1 is the last")
    add("--workloads", nargs="+", help="as in the tables, such as mixed, short or not-causal")
    add("--strategies", nargs="+", help="ringattn's")
    add("--kernel", help="ringattn's")
    add("--layout", choices=["bshd", "bhsd"], help="ringattn's")
    add("--only", metavar="REGEX", help="keep the contenders whose names match")
    add("--skip", metavar="REGEX", help="drop the contenders whose names match")
    add("--repeats", type=int, help="samples of each contender on each rank, at most")
    add("--burst", type=float, help="seconds that a sample lasts, at least")
    add("--budget", type=float, help="seconds after which a contender gets no further sample on a rank")
    add("--forward", action=switch, help="also time forward alone")
    add("--ideal", action=switch, help="also time the kernel on the whole sequence")
    add("--packs", type=int, help="how many packs")
    add("--steps", type=int, help="how many new lengths")
    add("--draws", type=int, help="how many random shapes")
    add("--shrink", type=int, help="divide every length by this, to try things out")
    add("--head-dim", type=int)
    add("--profile", action="store_true", help="print each contender's longest kernels and Python functions")
    return parser


def run(names: Sequence[str], options: Options, path: Path | None) -> dict[str, Any]:
    machine = {
        "device": torch.cuda.get_device_name() if ON_GPU else "CPU",
        "torch": torch.__version__,
        "flash_attn_4": has_flash_attn_4(),
        "emulated": not REAL,
        "priority": options.priority,
    }
    results: dict[str, Any] = {"machine": machine, "options": repr(options), "suites": {}}
    for name in names:
        start = time.perf_counter()
        suite: dict[str, Any] = {"about": SUITES[name].__doc__, "rows": []}
        results["suites"][name] = suite
        try:
            for row in SUITES[name](options):
                suite["rows"].append(row)
                if path is not None and REAL_RANK == 0:
                    draft = path.with_name(path.name + ".part")  # a kill must not leave half a file
                    draft.write_text(json.dumps(results))
                    draft.replace(path)
        finally:
            if REAL_RANK == 0:
                print(section(name, suite, machine), flush=True)
                print(f"{name} took {time.perf_counter() - start:.1f} s", file=sys.stderr)
    return results


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if a contender failed."""
    cli = parser()
    given = vars(cli.parse_args(argv))
    commands, path, picture = given.pop("commands"), given.pop("json"), given.pop("picture")
    if names := [command for command in commands if command in SUITES]:
        effort = {field.name: given.pop(field.name) for field in fields(Effort) if field.name in given}
        options = Options(**given, effort_changes=effort)
        with real_group(options.priority):
            results = run(names, options, path)
    elif path is None:
        cli.error("tables and plot need --json")
    else:
        results = json.loads(path.read_text())
    if "tables" in commands and not names:
        for name, suite in results["suites"].items():
            print(section(name, suite, results["machine"]))
    if "plot" in commands and REAL_RANK == 0:
        plot(results, picture)
    return int(any("error" in row for name in names for row in results["suites"][name]["rows"]))


if __name__ == "__main__":
    sys.exit(main())
