"""What a pass costs: memory traffic, compute, all-reduces, kernel launches, and the scheduler's overhead."""

import math
from dataclasses import dataclass

from labkit.simulation.caches import LayerKeys
from labkit.simulation.formats import Bits
from labkit.simulation.hardware import LAUNCHES_AROUND_LAYERS, Hardware
from labkit.simulation.shapes import Shape
from labkit.textbook.passes import Pass

Work = tuple[float, float]  # the seconds of its memory traffic, and of its compute. The slower of the two rules


@dataclass(frozen=True)
class Cost:
    shape: Shape
    hardware: Hardware
    gpus: int
    bits: Bits
    attention_layers: list[tuple[LayerKeys, int, int]]  # each kind, how many have it, and its bytes read per token
    state_bytes: int  # of a row
    launches_per_layer: int | None = None  # None for a tuned server, whose few launches are in the fitted overhead
    cuda_graphs: bool = False

    def seconds(self, pass_: Pass) -> float:
        hardware = self.hardware
        working = sum(map(max, self.work(pass_))) + self.all_reduces(pass_.tokens_computed)
        launching = self.launches(pass_) * hardware.launch_seconds
        # A GPU works while Python launches the next kernels. A CPU has to do the two in turn.
        busy = working + launching if hardware.is_cpu else max(working, launching)
        return busy + self.overhead(len(pass_.feeds), sum(feed.end for feed in pass_.feeds))

    def regime(self, pass_: Pass) -> str:
        """What limits the pass."""
        work, all_reduces = self.work(pass_), self.all_reduces(pass_.tokens_computed)
        if self.launches(pass_) * self.hardware.launch_seconds > sum(map(max, work)) + all_reduces:
            return "launch-bound"
        traffic, compute = max(work, key=max)
        if all_reduces > max(traffic, compute):
            return "link-bound"
        return "memory-bound" if traffic > compute else "compute-bound"

    def launches(self, pass_: Pass) -> int:
        if self.launches_per_layer is None:
            return 0
        is_replayed = self.cuda_graphs and all(feed.count == 1 and feed.logits for feed in pass_.feeds)
        is_fused = pass_.tokens_computed <= self.hardware.fused_tokens
        if pass_.packed and (is_replayed or is_fused):
            return LAUNCHES_AROUND_LAYERS
        return LAUNCHES_AROUND_LAYERS + self.shape.layers * self.launches_per_layer

    def work(self, pass_: Pass) -> list[Work]:
        logits = sum(feed.logits for feed in pass_.feeds)
        states = self.timed(2 * len(pass_.feeds) * self.state_bytes, 0)  # each is read, and written back
        attention = (self.attention(pass_, *kind) for kind in self.attention_layers)
        return [self.linear_layers(pass_.tokens_computed, logits), states, *attention]

    def linear_layers(self, tokens: int, logits: int) -> Work:
        """Weights are read once for all tokens, while they are multiplied."""
        shape, bits = self.shape, self.bits
        # Each token visits a few of the experts, so the more tokens there are, the more experts are read.
        experts_read = shape.experts * (1 - (1 - shape.expert_share) ** tokens)
        reading = shape.body * bits.body + experts_read * bits.experts + (shape.head * bits.tables if logits else 0)
        products = tokens * (shape.body + shape.experts * shape.expert_share)
        return self.timed(reading / 8, 2 * (products / (2 if bits.is_fp8 else 1) + logits * shape.head))

    def attention(self, pass_: Pass, kind: LayerKeys, layers: int, bytes_per_token: int) -> Work:
        """Every row has a cache of its own to read, so this part grows with the rows and their length."""
        reach, is_packed, keys, pairs = kind.window or kind.top_k or math.inf, pass_.packed, 0.0, 0.0
        rectangle = (0, 0) if is_packed else (pass_.width, pass_.columns)
        for feed in pass_.feeds:
            count, end = (feed.count, feed.end) if is_packed else rectangle
            keys += min(end, reach + count - 1)
            pairs += count * min(end - (count - 1) / 2, reach)
        return self.timed(layers * keys * bytes_per_token, layers * 2 * pairs * kind.width)

    def all_reduces(self, tokens: float) -> float:
        """Twice in each layer, the GPUs add up their parts of each token's vector, in 16 bits."""
        hardware, gpus = self.hardware, self.gpus
        sent = 2 * (gpus - 1) / gpus * tokens * self.shape.hidden_size * 2  # by each GPU, round a ring
        each = math.log2(gpus) * hardware.all_reduce_seconds + sent / (hardware.link_bandwidth * hardware.link_reached)
        return 2 * self.shape.layers * each

    def overhead(self, rows: float, tokens: float) -> float:
        """It is the same on any number of GPUs. `tokens` are all that the rows hold."""
        hardware = self.hardware
        rounding = self.shape.layers * hardware.rounding_seconds if self.bits.is_fp8 else 0
        return hardware.pass_seconds + rows * hardware.row_seconds + tokens * hardware.token_seconds + rounding

    def timed(self, bytes_read: float, operations: float) -> Work:
        """Each GPU does its share."""
        hardware = self.hardware
        traffic = bytes_read / (self.gpus * hardware.bandwidth * hardware.bandwidth_reached)
        return traffic, operations / (self.gpus * hardware.flops * hardware.flops_reached)
