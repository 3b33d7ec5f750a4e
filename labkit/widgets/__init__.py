"""Controls for the lessons. They call the engine and the plots, and use only what ipywidgets 7 has, as on Colab."""

from labkit.widgets.experiment import Experiment, Trial
from labkit.widgets.explorer import FindTheBug, MistakePanel, PassExplorer
from labkit.widgets.panel import Panel
from labkit.widgets.playground import Playground

__all__ = ["Experiment", "FindTheBug", "MistakePanel", "Panel", "PassExplorer", "Playground", "Trial"]
