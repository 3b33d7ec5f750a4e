"""Any model on any device, without its weights: the real scheduler and cache books, on a clock that only pretends."""

from labkit.simulation.hardware import Hardware
from labkit.simulation.load import Load, chat_load, read_load
from labkit.simulation.simulate import highest_rate

__all__ = ["Hardware", "Load", "chat_load", "highest_rate", "read_load"]
