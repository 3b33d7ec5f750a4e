"""`labkit.watch`: record the passes of somebody else's loop, and find the first wrong one.

watcher.py     the hooks: each forward call becomes a `Call` (call.py), with the keys that it read (keys.py)
strands.py     a call's rectangle, cut into one strand for each text in it
follower.py    whose text is it? The cached keys say (lineage.py), and the strand becomes a `Line` (lines.py, record.py)
rules/         the mistakes that have a name
alone.py       the last word: each line's logits against its text alone
report.py      the verdict, in the words of problems.py, with waste.py; picture.py and explorer.py show it
"""
