"""Pictures of runs. They read traces and never call a model."""

from labkit.foundation.typecheck import typed
from labkit.plots.attention import draw_head
from labkit.plots.caches import draw_handover, draw_memory
from labkit.plots.charts import draw_bars, draw_chunk_costs, draw_curves, draw_pass_costs, draw_roofline
from labkit.plots.comparison import draw_comparison
from labkit.plots.drafts import draw_draft_lengths, draw_sampled, draw_speed_ups
from labkit.plots.images import draw_images
from labkit.plots.passes import draw_pass
from labkit.plots.schedule import draw_batches, draw_timeline
from labkit.plots.serving import draw_latencies, draw_load, draw_prefix_tree
from labkit.plots.speculation import draw_rounds, draw_time_by_model

__all__ = [
    "draw_bars",
    "draw_batches",
    "draw_chunk_costs",
    "draw_comparison",
    "draw_curves",
    "draw_draft_lengths",
    "draw_handover",
    "draw_latencies",
    "draw_head",
    "draw_images",
    "draw_load",
    "draw_memory",
    "draw_pass",
    "draw_pass_costs",
    "draw_prefix_tree",
    "draw_roofline",
    "draw_rounds",
    "draw_sampled",
    "draw_speed_ups",
    "draw_time_by_model",
    "draw_timeline",
]

globals().update({name: typed(globals()[name]) for name in __all__ if name.startswith("draw_")})
