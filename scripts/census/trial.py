"""What happens to one class of model on the ranks."""

import copy
import re
import warnings
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers

import ringattn
from ringattn.integrations.transformers.known_models import TABLE, layer_name
from scripts.census.batches import KINDS, Media, make_batches, make_images
from scripts.census.compare import (
    EVERYTHING,
    TOLERANCE,
    eager_splits,
    mean_over_ranks,
    small_pieces,
    step,
    worst_error,
)
from scripts.census.roles import recurrent_classes, roles
from scripts.census.tiny import tiny_model

EXACT, REFUSED, UNTRIED, WRONG = "Exact", "Refused", "Untried", "Accepted and wrong"
_REFUSAL = "cannot be made context-parallel: "


class Result(NamedTuple):
    verdict: str
    note: str = ""  # For the page.
    detail: str = ""  # For the terminal.
    model_type: str = ""  # This and the rest are for the table of known models.
    layers: tuple[str, ...] = ()
    recurrent: tuple[tuple[str, list[str]], ...] = ()
    roles: tuple[tuple[str, str], ...] = ()


def trial(mesh: Any, class_name: str, with_images: bool) -> Result:
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    try:
        return _trial(mesh, class_name, with_images)
    except ValueError as error:
        if _REFUSAL not in str(error):
            raise
        if "it fails on a shard" in str(error) and not _runs_unsharded(mesh, class_name):
            return Result(UNTRIED, detail=str(error))
        reason = str(error).partition(_REFUSAL)[2].partition(". ")[0].rstrip(".")
        return Result(
            REFUSED, re.sub(r"^layer \S+ (\(\w+\) )?", "a layer ", reason).partition(", with")[0], str(error)
        )


def _runs_unsharded(mesh: Any, class_name: str) -> bool:
    reference = tiny_model(class_name, mesh.device_type)
    try:
        step(reference, make_batches(reference, KINDS[0], None)[1])
    except Exception:
        return False
    return True


def _trial(mesh: Any, class_name: str, with_images: bool) -> Result:
    try:
        reference = tiny_model(class_name, mesh.device_type)
    except Exception as error:
        _parallelize_without_weights(class_name)
        return Result(UNTRIED, detail=repr(error))
    recurrent = recurrent_classes(reference)
    # With no layer known, every model also passes or fails its trial run here.
    with mock.patch.dict(TABLE, layers={}, recurrent=recurrent, roles=roles(reference)):
        result = _compare(mesh, reference, with_images)
    if result.verdict != EXACT:
        return result
    layers = tuple(sorted({layer_name(module) for module in reference.modules()}))
    return result._replace(
        model_type=reference.config.model_type,
        layers=layers,
        recurrent=tuple(recurrent.items()),
        roles=tuple(roles(reference).items()),
    )


def _compare(mesh: Any, reference: Any, with_images: bool) -> Result:
    model = copy.deepcopy(reference)
    cp = ringattn.parallelize(model, mesh)
    pooled = copy.deepcopy(reference)
    pool = ringattn.parallelize(pooled, mesh, own_batches=True)

    notes, errors, failure, first_case = {}, [], "", None
    for media in ("text", "images")[: 1 + with_images]:
        try:
            images: Media | None = make_images(reference) if media == "images" else None
            pairs = [make_batches(reference, kind, images) for kind in KINDS]
            cases = [(batch, step(reference, alone)) for batch, alone in pairs]
            assert all(t.isfinite().all() for _, expected in cases for t in expected.values()), "Not finite."
        except Exception as error:
            failure = repr(error)
            break
        for kind, (batch, expected) in zip(KINDS, cases, strict=True):
            with cp.no_sync():
                actual = mean_over_ranks(step(model, cp.shard_batch(batch)))
            errors.append((*worst_error(actual, expected), kind, media))
            if kind != "plain":
                with cp.no_sync(), small_pieces(), cp.parallelism.asking(memory=EVERYTHING):
                    actual = mean_over_ranks(step(model, cp.shard_batch(batch)))
                errors.append((*worst_error(actual, expected), kind, media, "memory"))
        # One rank has padded text, and the other a pack, which has the images if there are any.
        first_case = first_case or cases[KINDS.index("padded")]
        batch, expected = cases[KINDS.index("packed")] if mesh.get_local_rank() else first_case
        expected = mean_over_ranks(expected)
        for memory in (None, EVERYTHING):
            with pool.no_sync(), eager_splits(), small_pieces(), pool.parallelism.asking(memory=memory):
                actual = mean_over_ranks(step(pooled, batch))
            errors.append((*worst_error(actual, expected), "own batches", media, "memory" * bool(memory)))
        notes[media] = "with images, and on text alone" if images else "tried on text alone" * with_images
    if not errors:
        return Result(UNTRIED, detail=failure)
    if max(errors)[0] > TOLERANCE:
        return Result(WRONG, detail=str([error for error in errors if error[0] > TOLERANCE]))
    return Result(EXACT, notes.get("images", notes["text"]), f"{max(errors)[0]:.1e} {failure}")


def _parallelize_without_weights(class_name: str) -> None:
    """A model that cannot be shrunk can still be refused at its full size."""
    try:
        kind = getattr(transformers, class_name)
        with torch.device("meta"):
            model = kind(kind.config_class())
    except Exception:
        return
    with mock.patch.dict(TABLE, recurrent=recurrent_classes(model), roles=roles(model)):
        ringattn.parallelize(model, None)
