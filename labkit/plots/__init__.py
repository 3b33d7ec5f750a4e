"""Pictures of runs. They read traces and never call a model."""

from labkit.plots.caches import draw_handover, draw_memory
from labkit.plots.charts import draw_bars, draw_curves, draw_pass_costs, draw_roofline
from labkit.plots.comparison import draw_comparison
from labkit.plots.passes import draw_pass
from labkit.plots.schedule import draw_batches, draw_timeline
from labkit.plots.speculation import draw_rounds, draw_time_by_model

__all__ = [
    "draw_bars",
    "draw_batches",
    "draw_comparison",
    "draw_curves",
    "draw_handover",
    "draw_memory",
    "draw_pass",
    "draw_pass_costs",
    "draw_roofline",
    "draw_rounds",
    "draw_time_by_model",
    "draw_timeline",
]
