"""The engine itself, written to be read. Begin at `Engine.step` in loop.py.

A plain decode step runs through these files:

    loop.py             one step: schedule, run a pass, accept its tokens
    scheduler.py        which rows run, and how many tokens each feeds
    row.py              a prompt and its progress; what it feeds in a pass
    passes.py           one call of the model, and who may look at whom
    layouts/packed.py   the fed tokens in one line, with the rows kept apart
    attention.py        queries against keys, without writing the whole table
    caches/store.py     where keys and values are kept
    detokenizer.py      a row's ids as text, and its stop strings
    device.py           tensors to the device and back, and the clock

Every other file adds one technique, and opens with what it does and why that is exact.

    exact          a row gets the tokens that it would get alone and uncached; the opposite is lossy
    target         the model whose answer we want, as opposed to a small draft model that guesses
    slot           room in the cache for one token's keys and values
    slot table     a row's list of slots
    sample point   a place in a row where the next token is chosen
"""
