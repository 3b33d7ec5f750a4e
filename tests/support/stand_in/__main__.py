"""Run a module on a stand-in: python -m tests.support.stand_in CARD MODULE [ARGUMENT...]"""

import runpy
import sys

from tests.support.stand_in import CARDS, stand_in

if len(sys.argv) < 3 or sys.argv[1] not in CARDS:
    sys.exit(f"{__doc__}\nThe cards are {', '.join(CARDS)}.")
_, name, *sys.argv = sys.argv
print(f"This {name} is a stand-in. Every time below is a CPU's, and says nothing of a GPU.", file=sys.stderr)
with stand_in(name):
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
