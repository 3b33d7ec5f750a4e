"""`labkit.watch` and `labkit.check_batch`: find the first wrong pass of somebody else's code.

hooks.py       each forward call of the model is copied, with the keys that it read (calls.py)
segments.py    a call's rectangle, cut into one segment for each text in it
tracker.py     whose text is it? The cached keys say (key_index.py), and the segment is kept as a record (records.py)
rules.py       the mistakes that one pass shows; hindsight.py has those that only later passes show
alone.py       the last word: each record's logits against its text alone
report.py      the verdict, in the words of problems.py; picture.py draws it
batch.py       all of that, for a single call
"""
