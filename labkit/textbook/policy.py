"""A scheduling policy: one function that looks at the server before each pass, and decides.

It changes who waits, and never a token: a row attends only to itself, and a preempted row keeps
its tokens. It cannot know how long a reply will be, and neither can a real server.

foundation/request/policy.py checks each decision and carries it out.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from labkit.textbook.admission import Request


@dataclass(frozen=True)
class LiveRequest(Request):
    generated: int  # tokens of its reply so far
    unfed: int  # tokens to prefill before its next token; 0 while it decodes
    slots: int  # of cache: what admitting it takes, or what preempting it frees


@dataclass(frozen=True)
class Server:
    now: float  # seconds
    waiting: list[LiveRequest]  # the preempted first, and then by arrival
    running: list[LiveRequest]  # by admission
    free_slots: float  # below 0, the youngest is soon preempted unless the policy picks another
    free_rows: int


@dataclass(frozen=True)
class Decision:
    admit: Sequence[LiveRequest] = ()
    preempt: Sequence[LiveRequest] = ()
    # To prefill in this pass: so many in all, spent in the order of admission; or so many for each
    # request. None leaves it to chunk_size and pass_tokens. Every decoding row feeds its one token.
    prompt_tokens: int | Mapping[LiveRequest, int] | None = None


def first_come_first_served(server: Server) -> Decision:
    admit, free_slots = [], server.free_slots
    for request in server.waiting[: server.free_rows]:
        if request.slots > free_slots:
            break
        admit.append(request)
        free_slots -= request.slots
    return Decision(admit)
