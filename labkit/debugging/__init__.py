"""`labkit.watch` and `labkit.check_batch`: find the first wrong pass of somebody else's code.

hooks.py       each forward call of the model is copied, with the keys that it read (calls.py, vectors.py)
segments.py    a call's rectangle, cut into one segment for each text in it
tracker.py     whose text is it? The cached keys say (key_index.py), and the segment is kept as a record (records.py)
rules.py       suspicions: where a pass's cache, mask or positions do not fit that text
choices.py     is it the right text? Each new token is traced to the logits that chose it
alone.py       are they the right logits? Each record's, against its text alone
blame.py       which suspicion explains a difference
report.py      the verdict, in the words of problems.py; picture.py draws it, and waste.py counts needless work
batch.py       all of that, for a single call
"""
