"""Lesson 9: Whisper."""

from itertools import product

from labkit.exercises.exercise import Exercise, Mistake


def next_draft_length(drafted: int, accepted: int) -> int:
    """Return how many tokens to draft in the next round."""
    return drafted + 2 if accepted == drafted else max(drafted - 1, 1)


def suppress(logits: list[list[float]], generated: int, always: list[int], at_begin: list[int]) -> list[list[float]]:
    """Return the logits with every banned token's score set to `float("-inf")`."""
    result = []
    for index, row in enumerate(logits):
        banned = always + at_begin if generated + index == 0 else always
        result.append([float("-inf") if token in banned else score for token, score in enumerate(row)])
    return result


_LOGITS = ([1.0, -2.0, 3.0], [2.0, 4.0, -1.0], [-3.0, 1.0, 5.0])

NEXT_DRAFT_LENGTH = Exercise(
    lesson=9,
    solution=next_draft_length,
    task="""
    **Write the heuristic schedule.** A *schedule* decides how many tokens to draft in each round. This one grows bold
    after a success and careful after a miss. If all `drafted` tokens were accepted, draft 2 more next time. Otherwise
    draft 1 fewer, but always at least 1. `accepted` counts draft tokens only, not the target's own token.
    """,
    hints=("There are two branches, and the test is `accepted == drafted`.", "`max(..., 1)` sets the floor."),
    example=(5, 3),
    cases=tuple((drafted, accepted) for drafted in range(1, 7) for accepted in range(drafted + 1)),
    mistakes=(
        Mistake(
            "The length can fall to 0, and then nothing is drafted. Keep it at 1 or more.",
            lambda drafted, accepted: drafted + 2 if accepted == drafted else drafted - 1,
        ),
        Mistake(
            "You grow when any token is accepted. Grow only when all of them are.",
            lambda drafted, accepted: drafted + 2 if accepted else max(drafted - 1, 1),
        ),
        Mistake(
            "You shrink from the number accepted. Shrink from the number drafted.",
            lambda drafted, accepted: drafted + 2 if accepted == drafted else max(accepted - 1, 1),
        ),
    ),
)

SUPPRESS = Exercise(
    lesson=9,
    solution=suppress,
    task="""
    **Suppress tokens in a checking pass.** Whisper bans a token by setting its *logit*, its score, to minus infinity.
    The tokens in `always` are banned everywhere. Those in `at_begin`, such as the end-of-text token, are banned only at
    the *first free position*: the first token of the transcript, just after the forced start, language and task tokens.

    A checking pass scores several positions at once. `logits[i][token]` is a token's score at the pass's position `i`,
    and the transcript had `generated` tokens before this pass. Return the logits with the bans applied.
    """,
    hints=(
        "Row `i` chooses token number `generated + i` of the transcript, counting from 0.",
        "`at_begin` applies only where `generated + i == 0`. `always` applies to every row, the last one too.",
    ),
    example=(list(_LOGITS), 0, [1], [2]),
    cases=tuple(product([list(_LOGITS[:n]) for n in (1, 2, 3)], (0, 1, 4), ([], [1], [0, 1]), ([], [2]))),
    mistakes=(
        Mistake(
            "You apply `at_begin` to the first row of every pass, so a transcript that is due to end there cannot.",
            lambda logits, generated, always, at_begin: suppress(logits, 0, always, at_begin),
        ),
        Mistake(
            "You apply `at_begin` to every row of the first pass. Only its first row is the first free position.",
            lambda logits, generated, *bans: [suppress([row], generated, *bans)[0] for row in logits],
        ),
        Mistake(
            "You apply `at_begin` everywhere, so the transcript can never end.",
            lambda logits, generated, always, at_begin: suppress(logits, generated, always + at_begin, []),
        ),
        Mistake(
            "The last row is skipped, so a banned token can come in as the bonus token.",
            lambda logits, *rest: suppress(logits[:-1], *rest) + logits[-1:],
        ),
        Mistake(
            "A logit of 0 is an ordinary score, and beats every negative one. A ban is minus infinity.",
            lambda *case: [[0.0 if score == float("-inf") else score for score in row] for row in suppress(*case)],
        ),
    ),
)

EXERCISES = (NEXT_DRAFT_LENGTH, SUPPRESS)
