"""The decoding loop and the techniques that it runs. Start reading at `loop.py`."""
