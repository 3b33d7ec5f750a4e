"""Build your own engine: six stages of `engine.py`, each written by the learner and run on the real model."""

from labkit.own_engine.engine import BLOCK, Row, left_pad
from labkit.own_engine.workshop import Workshop

__all__ = ["BLOCK", "Row", "Workshop", "left_pad"]
