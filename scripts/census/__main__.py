"""Try `parallelize` on a tiny model of every causal and image-text class, and write down the results.

They go to docs/census.md, and to the table of known models that the package ships.

python -m scripts.census                # every type
python -m scripts.census llama gemma4   # some types; prints, and writes nothing
"""

import argparse
import json
import sys
from multiprocessing import forkserver
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

from ringattn.testing import run_on_ranks
from scripts.census.trial import EXACT, REFUSED, UNTRIED, WRONG, Result, trial

PAGE = Path(__file__).parents[2] / "docs" / "census.md"
TABLE = Path(__file__).parents[2] / "ringattn" / "integrations" / "transformers" / "known_models.json"
FAMILIES = {
    "Causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "Image-text": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
_INTRODUCTION = """\
# Which transformers models work

`python -m scripts.census` writes this page. It builds a tiny random model of every type in transformers
{version}, with settings such as sliding windows, indexers, shared keys and routers' losses switched on. It
then compares the loss and every gradient on two ranks with one process's, in float32, for a plain, a padded
and a packed batch. The last two also run as two ranks' [own batches](own-batches.md), and all their runs are
repeated with all of [`Memory`](memory.md) switched on. This page's results are from the {device}.

*Exact* is within 1e-4. *Untried* means that `parallelize` was not seen to refuse the model, but the script
could not build it or run it unsharded. Those get a [trial run](models.md#which-models) when they are used."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*", help="model types, as in a config's model_type")
    types = parser.parse_args().types
    # Ranks are started anew after each failure, and these imports are slow.
    if not torch.cuda.is_available():
        forkserver.set_forkserver_preload(["scripts.census.trial", "torch.distributed.tensor"])
        forkserver.ensure_running()
    results: dict[str, dict[str, Result]] = {family: {} for family in FAMILIES}
    for family, classes in FAMILIES.items():
        for model_type, class_name in classes.items():
            if model_type in types or not types:
                results[family][model_type] = result = _on_two_ranks(class_name, family == "Image-text")
                print(family, model_type, *result[:3], sep=" | ", flush=True)
    if not types:
        PAGE.write_text(_page(results), "utf-8")
        TABLE.write_text(_table([r for family in results.values() for r in family.values()]), "utf-8")
    return any(result.verdict == WRONG for family in results.values() for result in family.values())


def _on_two_ranks(class_name: str, with_images: bool) -> Result:
    try:
        return run_on_ranks(trial, 2, class_name, with_images)[0]
    except (RuntimeError, TimeoutError) as error:  # Accepted, and then neither exact nor refused.
        return Result(WRONG, str(error).strip().splitlines()[-1])


def _table(results: list[Result]) -> str:
    """JSON with a line for each model type, so that a new census shows as a short diff."""
    layers: dict[str, set[str]] = {}
    for result in results:
        if result.verdict == EXACT:
            layers.setdefault(result.model_type, set()).update(result.layers)
    recurrent = {name: functions for result in results for name, functions in result.recurrent}

    roles = {name: role for result in results for name, role in result.roles}

    def lines(entries: dict) -> str:
        return ",\n".join(
            f"{json.dumps(name)}: {json.dumps(entries[name], default=sorted)}" for name in sorted(entries)
        )

    sections = {"transformers": json.dumps([transformers.__version__])}
    for name, entries in (("roles", roles), ("recurrent", recurrent), ("layers", layers)):
        sections[name] = f"{{\n{lines(entries)}\n}}"
    return "{" + ",\n".join(f'"{name}": {text}' for name, text in sections.items()) + "}\n"


def _page(results: dict[str, dict[str, Result]]) -> str:
    verdicts = EXACT, REFUSED, UNTRIED, WRONG
    totals = ["| Models | " + " | ".join(verdicts) + " |", "|---" * 5 + "|"]
    sections = []
    for family, by_type in results.items():
        counts = [str(sum(result.verdict == verdict for result in by_type.values())) for verdict in verdicts]
        totals.append(f"| {family} | {' | '.join(counts)} |")
        groups: dict[tuple[int, str], list[str]] = {}
        for model_type, result in by_type.items():
            groups.setdefault((verdicts.index(result.verdict), result.note), []).append(f"`{model_type}`")
        rows = [
            f"| {verdicts[verdict]}{': ' * bool(note)}{note} | {', '.join(names)} |"
            for (verdict, note), names in sorted(groups.items())
        ]
        sections += [f"## {family} models", "\n".join(["| Result | Model types |", "|---|---|", *rows])]
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    introduction = _INTRODUCTION.format(version=transformers.__version__, device=device)
    return "\n\n".join([introduction, "\n".join(totals), *sections]) + "\n"


if __name__ == "__main__":
    sys.exit(main())
