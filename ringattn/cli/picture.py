"""The mask, coloured by the rank that computes each pair under the ring."""

import numpy as np

from ringattn.plan.steps import BlockPlan

_PIXELS = 768


def draw(plans: dict[str, BlockPlan], path: str) -> None:
    try:
        from matplotlib import colormaps
        from matplotlib.cm import ScalarMappable
        from matplotlib.colors import ListedColormap, Normalize
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator
    except ImportError as error:
        raise ValueError("--picture needs matplotlib: pip install 'ringattn[plot]'.") from error
    first = next(iter(plans.values()))
    ranks, tokens = first.size, first.mask.queries.length
    palette = (
        colormaps["tab10"](np.arange(ranks)) if ranks <= 10 else colormaps["turbo"](np.linspace(0, 1, ranks))
    )
    columns = min(len(plans), 2)
    rows = -(-len(plans) // columns)
    figure = Figure(figsize=(4.6 * columns + 1, 4.6 * rows + 0.4), layout="constrained")
    for number, (name, plan) in enumerate(plans.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        axes.imshow(pixels(plan, palette[:, :3]), extent=(0, tokens, tokens, 0))
        work = max(plan.pairs) * ranks / sum(plan.pairs)
        axes.set_title(
            f"{name}\nmost work {work:.2f} x mean, {plan.transfers.fetched.sum():,} keys fetched", size=10
        )
        axes.set(xlabel="key", ylabel="query")
        axes.locator_params(nbins=4)
    scale = ScalarMappable(Normalize(-0.5, ranks - 0.5), ListedColormap(palette))
    figure.colorbar(scale, ax=figure.axes, label="rank", ticks=MaxNLocator(integer=True), shrink=0.6)
    figure.suptitle("Who computes each pair (pale: the key is fetched)")
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise ValueError(f"--picture cannot be written: {error}") from error


def pixels(plan: BlockPlan, palette: np.ndarray) -> np.ndarray:
    """An RGB image. A pixel shows if any of its pairs is visible, so that thin windows do too."""
    tokens = plan.mask.queries.length
    side = min(tokens, _PIXELS)
    edges = -(-np.arange(side + 1) * tokens // side)
    starts, ranks = np.array(sorted((p.start, r) for r, pieces in enumerate(plan.queries) for p in pieces)).T
    owners = ranks[np.searchsorted(starts, edges[:-1], side="right") - 1]
    image = np.ones((side, side, 3))
    for row, (top, bottom) in enumerate(zip(edges[:-1].tolist(), edges[1:].tolist(), strict=True)):
        colour = palette[owners[row]]
        for i in plan.mask.blocks_of_queries(top, bottom):
            if block := plan.mask.blocks[i].clip(top, bottom):
                seen = slice(block.k_start * side // tokens, (block.k_stop - 1) * side // tokens + 1)
                image[row, seen] = np.where(owners[seen, None] == owners[row], colour, 0.55 + 0.45 * colour)
    return image
