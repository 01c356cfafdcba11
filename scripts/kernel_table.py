"""Write the table of docs/kernels.md from the kernels' declarations: `python -m scripts.kernel_table`."""

import re
from pathlib import Path

import torch

from ringattn.kernels import registry
from ringattn.kernels.contract import OPTIONS, Kernel, Problem, describe_sizes

PAGE = Path(__file__).parents[1] / "docs" / "kernels.md"

_NEVER_RUN = ("flash_attn_3",)  # Its adapter has met only a stand-in.
_DTYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}
_CALLS = {"causal": "one tile", "varlen": "many documents", "blocks": "any mask"}
_ON_CPU = Problem(device=torch.device("cpu"), dtype=torch.float32, head_size=64, value_size=64)


def table() -> str:
    kernels = [
        registry.configure(name) for name in registry.BUILT_IN if name != "sdpa"
    ]  # It declares nothing.
    rows = []
    for kernel in kernels:
        rows += [_row(kernel.name, own) for own in dict.fromkeys([kernel, kernel.specialize(_ON_CPU)])]
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _row(name: str, kernel: Kernel) -> dict[str, str]:
    s = kernel.supports
    low, high = s.capabilities
    cuda = "cuda" + (
        "" if not low else f" {low}+" if high == 99 else f" {low}" if low == high else f" {low}-{high}"
    )
    options = ", ".join(s.options) or "none"
    if len(missing := [option for option in OPTIONS if option not in s.options]) < len(s.options):
        options = f"all but {', '.join(missing)}" if missing else "all"
    return {
        "Kernel": f"`{name}`" + " †" * (name in _NEVER_RUN),
        "Devices": ", ".join(cuda if device == "cuda" else device for device in s.devices),
        "Dtypes": ", ".join(_DTYPES[dtype] for dtype in s.dtypes),
        "Head sizes": describe_sizes(kernel) + "; the value's may differ" * s.value_size,
        "One call takes": _CALLS[s.masks],
        "Options": options,
        "Backward": "yes" if s.backward else "no",
        "Deterministic": "yes" if s.deterministic else "no",
    }


def current_page() -> str:
    page, found = re.subn(
        r"^\| Kernel \| Devices .*\n(\|.*\n)*", lambda _: table(), PAGE.read_text("utf-8"), flags=re.M
    )
    if found != 1:
        raise ValueError(f"{PAGE} has {found} tables that begin with Kernel and Devices; expected one.")
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
