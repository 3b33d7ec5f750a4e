"""Work that a loop did and did not need, and the call of `labkit.generate` that leaves it out."""

from dataclasses import dataclass

from labkit.debugging.follower import Follower

SHORTEST_PREFIX = 4  # tokens; prompts that share fewer do so by chance


@dataclass(frozen=True, repr=False)
class Waste:
    """Each count is of tokens that went through the model."""

    computed: int = 0
    pads: int = 0
    finished: int = 0  # fed to rows after their end
    prefix: int = 0  # of a prompt, and computed before for another
    uncached: int = 0  # computed before for the same row
    call: str = ""

    @property
    def total(self) -> int:
        return self.pads + self.finished + self.prefix + self.uncached

    def __repr__(self) -> str:
        if not self.total:
            return "No waste: no pads, no finished rows, no prefix computed again."
        kinds = {
            "on pads": self.pads,
            "on finished rows": self.finished,
            "on a prefix computed again": self.prefix,
            "for want of a cache": self.uncached,
        }
        parts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)
        share = f"{self.total:,} of {self.computed:,} tokens ({self.total / self.computed:.0%})"
        return f"Waste: {share}: {parts}.\n  To avoid it: {self.call}"


def measure(follower: Follower) -> Waste:
    pads = finished = prefix = uncached = 0
    for pass_ in follower.passes:
        pads += pass_.pad_tokens
        for line in pass_.lines:
            if line.wasted:
                finished += line.count
            elif line.steps and not line.start:
                uncached += line.count - 1
            elif not line.steps and line.repeated >= SHORTEST_PREFIX:
                prefix += min(line.repeated, line.count - 1)  # a prompt's last token is fed for its logits
    subject = follower.subject
    longest = max((line.end - line.prompt_length + 1 for line in follower.latest), default=1)
    can_pack = subject.takes_positions and subject.hf._supports_attention_backend
    options = [f"max_new_tokens={longest}"]
    options += [f'layout="{"packed" if can_pack else "equal_length"}"'] if pads else []
    options += ["drop_finished=True"] if finished else []
    options += ["share_prefix=True"] if prefix else []
    call = f"labkit.generate({subject.spelling}, prompts, {', '.join(options)})"
    return Waste(sum(pass_.tokens_computed for pass_ in follower.passes), pads, finished, prefix, uncached, call)
