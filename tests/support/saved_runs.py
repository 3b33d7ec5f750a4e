"""Runs as earlier releases saved them."""

from pathlib import Path

FIRST_FORMAT = Path(__file__).parents[1] / "fixtures" / "run-v1.json"  # never regenerate: users hold files like it


def view(run):
    passes = [
        (p.kind, p.input_ids, p.position_ids, p.attention_mask, p.roles, p.seconds, p.memory_map, p.table_map)
        for p in run.trace
    ]
    return passes, {name: value for name, value in vars(run).items() if name != "trace"}
