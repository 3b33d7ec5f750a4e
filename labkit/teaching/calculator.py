"""How large is a model's cache? Only its config is read."""

from labkit.errors import LabkitError
from labkit.plots.charts import draw_bars
from labkit.plots.style import INK, Picture, write
from labkit.simulation.shapes import find_shape

BITS = (32, 16, 8, 4)


def cache_calculator(model: str, tokens: int, rows: int) -> tuple[Picture, str]:
    """The size of a cache, worked out from the config of any model: a built-in name, a Hub name or a folder."""
    shape = find_shape(model := model.strip())
    cache = shape.cache
    if shape.context and tokens > shape.context:
        raise LabkitError(
            f"{tokens:,} tokens are past the context of {model}, which is {shape.context:,}. Choose fewer."
        )
    kept = {"every token kept": tokens * cache.numbers_per_token} if cache.kept else {}
    if any(layer.window for layer in cache.kept):
        kept["sliding layers freed"] = cache.numbers(tokens)
    sizes = {name: [rows * numbers * bits / 8e6 for bits in BITS] for name, numbers in kept.items()}
    caption = f"{cache.numbers_per_token:,} numbers per token, over all layers."
    caption = f"{caption} Quantizing adds a few percent for scales." if kept else "No keys and values."
    if cache.state_numbers:
        fixed = [rows * cache.state(bits) / 1e6 for bits in BITS]
        sizes = {
            f"{name}, and the state": list(map(sum, zip(each, fixed, strict=True))) for name, each in sizes.items()
        }
        sizes["the state alone"] = fixed
        caption += f" A recurrent state of {cache.state_numbers:,} numbers per row, however long the row."
    title = f"The cache of {shape.name}: {rows} × {tokens:,} tokens"
    picture = draw_bars([f"{bits} bits" for bits in BITS], sizes, "MB", title)
    stored = "as stored" if shape.stored else "in 16 bits"
    weights, axes = (shape.weight_bytes(shape.stored) if shape.stored else shape.weights * 2) / 1e6, picture.axes[0]
    if weights < axes.get_ylim()[1]:
        for label in axes.texts:  # or the line would strike it through
            label.set_bbox({"facecolor": "white", "edgecolor": "none", "pad": 0})
        axes.axhline(weights, color=INK, linestyle="--", linewidth=1)
        write(axes, len(BITS), weights, f"the weights {stored}:\n{weights:,.0f} MB", va="bottom")
        axes.set_xlim(right=len(BITS) + 0.55)
    return picture, f"{caption} The weights take {weights:,.0f} MB {stored}."
