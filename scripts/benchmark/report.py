"""Markdown tables from rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from .contenders import OURS
from .measure import BACKWARD_FACTOR, MIB, Row

CELL = ("workload", "seq_len", "world", "link")


def tokens(count: int) -> str:
    return f"{count // 1024}K" if count % 1024 == 0 else str(count)


def _tflops(flops: float, ms: float) -> str:
    return f"{flops / ms / 1e9:.0f}"


def _ranks(row: Row) -> str:
    ranks = [str(rank) for rank in row["ranks"]]
    played = "all" if len(ranks) == row["world"] else ",".join(ranks)
    return f"{row['slowest_rank']} of {played}" if "slowest_rank" in row else played


# A column is left empty in a row that lacks what it needs, and left out if no row has that.
COLUMNS: list[tuple[str, tuple[str, ...], Callable[..., str]]] = [
    ("ms", ("ms",), "{:.3f}".format),
    ("TFLOP/s", ("forward_flops", "ms"), lambda flops, ms: _tflops(BACKWARD_FACTOR * flops, ms)),
    ("of ideal", ("ideal_ms", "ms"), lambda ideal, ms: f"{ideal / ms:.0%}"),
    ("fwd ms", ("forward_ms",), "{:.3f}".format),
    ("fwd TFLOP/s", ("forward_flops", "forward_ms"), _tflops),
    ("fwd of ideal", ("ideal_forward_ms", "forward_ms"), lambda ideal, ms: f"{ideal / ms:.0%}"),
    ("tokens/s", ("tokens", "ms"), lambda count, ms: f"{count / ms * 1e3:,.0f}"),
    ("fixed ms", ("fixed_ms",), "{:.3f}".format),
    ("extra cost", ("extra_cost",), "{:+.1%}".format),
    ("relative error", ("relative_error",), "{:.3f}".format),
    ("CPU ms", ("host_ms",), "{:.3f}".format),
    ("planning ms", ("planning_ms",), "{:.1f}".format),
    ("planned ahead ms", ("planned_ahead_ms",), "{:.1f}".format),
    ("equal sharder ms", ("equal_sharder_ms",), "{:.1f}".format),
    ("MiB sent", ("sent_bytes",), lambda size: f"{size / MIB:.1f}"),
    ("peak MiB", ("peak_bytes",), lambda size: f"{size / MIB:.0f}"),
    ("error", ("error",), lambda error: error.replace("|", "/")),
]


def _grouped(rows: Sequence[Row], keys: Sequence[str]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return list(groups.values())


def _over_packs(rows: Sequence[Row]) -> Row:
    """The mean of one contender's rows. If it failed on any pack, the failure."""
    if failures := [row for row in rows if "error" in row]:
        return failures[0]
    if len(rows) == 1:
        return rows[0]
    mean = {key: value for key, value in rows[0].items() if key not in ("slowest_rank", "pack")}
    for key, value in mean.items():
        if isinstance(value, float) and all(key in row for row in rows):
            mean[key] = fmean(row[key] for row in rows)
    return mean | {"packs": len(rows)}


def averaged(rows: Sequence[Row]) -> list[Row]:
    """One row for each cell and contender."""
    packs = [row for row in rows if "pack" in row]
    rest = [row for row in rows if "pack" not in row]
    return rest + [_over_packs(group) for group in _grouped(packs, (*CELL, "contender"))]


def fastest_by_family(rows: Sequence[Row]) -> dict[str, Row]:
    """Of one cell's rows, each peer's fastest variant."""
    fastest: dict[str, Row] = {}
    for row in rows:
        family = row["contender"].partition(":")[0]
        if family != OURS and "error" not in row:
            fastest[family] = min(fastest.get(family, row), row, key=lambda other: other["ms"])
    return fastest


def _markdown(lines: Sequence[dict[str, str]]) -> str:
    heads = list(dict.fromkeys(head for line in lines for head in line))
    rows = [heads, ["---"] * len(heads), *([line.get(head, "") for head in heads] for line in lines)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def tables(rows: Sequence[Row], emulated: bool = True) -> str:
    """Every figure, then ringattn's speed over each peer's fastest variant."""
    rows = averaged(rows)
    labels: dict[str, Callable[[Row], Any]] = {
        "workload": lambda row: row["workload"],
        "tokens": lambda row: tokens(row["seq_len"]),
        "W": lambda row: row["world"],
        "GB/s": lambda row: row["link"] or "",
        "packs": lambda row: row.get("packs", ""),
        "ideal's kernel": lambda row: row.get("ideal_kernel", ""),
    }
    # What all rows share is said once, above the table.
    sound = [row for row in rows if "error" not in row] or rows
    shared = {head: label(sound[0]) for head, label in labels.items() if len(set(map(label, sound))) == 1}
    figures, speeds = [], []
    for group in _grouped(rows, CELL):
        for row in group:
            line = {head: str(label(row)) for head, label in labels.items() if head not in shared}
            line["contender"] = row["contender"]
            figures.append(line | _figures(row, emulated))
            rivals = fastest_by_family(group)
            if row["contender"].startswith(OURS) and "host_ms" in row and rivals:  # timed warm
                ratios = {family: f"{rival['ms'] / row['ms']:.2f}" for family, rival in rivals.items()}
                speeds.append(line | {f"speed over {family}": ratio for family, ratio in ratios.items()})
    caption = ", ".join(f"{head}: {value}" for head, value in shared.items() if value != "")
    return "\n\n".join([caption, *(_markdown(lines) for lines in (figures, speeds) if lines)])


def _figures(row: Row, emulated: bool) -> dict[str, str]:
    figures = {
        head: show(*(row[key] for key in keys))
        for head, keys, show in COLUMNS
        if all(key in row for key in keys)
    }
    if emulated and row.get("ranks"):
        figures["slowest rank"] = _ranks(row)
    return figures


def section(name: str, suite: dict[str, Any], machine: dict[str, Any]) -> str:
    """A suite's tables, under a heading that says where they were measured."""
    link = "emulated link, one rank at a time" if machine["emulated"] else "real ranks"
    if "priority" in machine:  # Older results do not record it.
        link += f", transfers at {machine['priority']} priority"
    software = f"torch {machine['torch']}, {'with' if machine['flash_attn_4'] else 'without'} flash-attn-4"
    body = tables(suite["rows"], machine["emulated"]) if suite["rows"] else "Nothing was measured."
    return f"## {name}: {link}\n\n{suite['about']} {machine['device']}, {software}.\n\n{body}\n"
