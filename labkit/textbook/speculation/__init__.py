"""Speculative decoding: guess several tokens cheaply, and check them all in one pass.

It is exact because a guess is only kept where the target would have chosen it too. The round itself
is the ordinary step, and reads top to bottom in ../loop.py. This folder holds what that step asks
for:

    draft_lengths.py   how many tokens to guess
    adaptive.py        the same, from the measured time of the passes
    drafters.py        the guesses
    confident.py       guesses for adaptive.py, each with its chance
    check.py           the rule that keeps or replaces a guess, when tokens are sampled
"""
