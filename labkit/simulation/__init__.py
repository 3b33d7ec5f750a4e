"""Any model on any device, without its weights: the real scheduler and cache books, on a clock that only pretends."""

from labkit.simulation.hardware import Hardware
from labkit.simulation.load import Load, chat_load
from labkit.simulation.planning import capacity, highest_rate
from labkit.simulation.traces import read_load

__all__ = ["Hardware", "Load", "capacity", "chat_load", "highest_rate", "read_load"]
