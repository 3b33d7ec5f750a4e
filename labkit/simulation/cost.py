"""What a pass costs: reading the weights, arithmetic, reading the cache, and overhead."""

from dataclasses import dataclass

from labkit.simulation.hardware import Hardware
from labkit.simulation.shapes import Shape
from labkit.textbook.passes import Pass


@dataclass(frozen=True)
class Cost:
    shape: Shape
    hardware: Hardware
    bytes_per_weight: float
    bytes_per_cached_number: float
    copies_cache: bool = False  # a cache that grows by concatenation is read and written once more in every pass

    def seconds(self, pass_: Pass) -> float:
        logits = sum(feed.logits for feed in pass_.feeds)
        return self.linear_layers(pass_.tokens_computed, logits) + self.attention(pass_) + self.overhead(pass_)

    def overhead(self, pass_: Pass) -> float:
        """The host's share: scheduling, starting kernels, and choosing each row's token."""
        hardware = self.hardware
        calls = 1 if pass_.packed and pass_.tokens_computed <= hardware.fused_tokens else self.shape.layers
        fixed = hardware.pass_seconds + calls * hardware.layer_seconds
        return fixed + len(pass_.feeds) * hardware.row_seconds

    def linear_layers(self, tokens: int, logits: int) -> float:
        """Weights are read once for all tokens, while they are multiplied. The slower of the two sets the time."""
        shape = self.shape
        # Each token visits a few of the experts, so the more tokens there are, the more experts are read.
        experts_read = shape.experts * (1 - (1 - shape.expert_share) ** tokens)
        reading = (shape.body + experts_read + (shape.head if logits else 0)) * self.bytes_per_weight
        operations = 2 * (tokens * (shape.body + shape.experts * shape.expert_share) + logits * shape.head)
        return self.slower_of(reading, operations)

    def attention(self, pass_: Pass) -> float:
        """Every row has a cache of its own to read, so this part grows with the rows and their length."""
        shape, seconds = self.shape, 0.0
        for window, layers in shape.windows:
            keys = pairs = 0.0
            for feed in pass_.feeds:
                count, end = (feed.count, feed.end) if pass_.packed else (pass_.width, pass_.columns)
                keys += min(end, window + count - 1)
                pairs += count * min(end - (count - 1) / 2, window)
            reading = keys * shape.cached_numbers * self.bytes_per_cached_number * (3 if self.copies_cache else 1)
            seconds += self.slower_of(layers * reading, layers * 2 * pairs * shape.attention_width)
        return seconds

    def slower_of(self, bytes_read: float, operations: float) -> float:
        hardware = self.hardware
        reading = bytes_read / (hardware.bandwidth * hardware.bandwidth_reached)
        return max(reading, operations / (hardware.flops * hardware.flops_reached))
