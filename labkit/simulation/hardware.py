"""Devices, by the figures on their makers' data sheets."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cache
from types import MappingProxyType
from typing import Any

import psutil
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from labkit.bench.machine import measure_speeds
from labkit.errors import LabkitError, unknown
from labkit.foundation.kernels import routines
from labkit.foundation.kernels.native_llama import MOST_TOKENS
from labkit.foundation.models.loading import pick_device, pick_dtype
from labkit.foundation.models.model import Model
from labkit.foundation.option_values import number, whole
from labkit.foundation.request.generate import generate

GIB = 1 << 30
THIS_MACHINE = "this machine"
# The operations of labkit's decode pass on a GPU, as `count_operations` finds them in a Llama.
LAUNCHES_PER_LAYER, LAUNCHES_AROUND_LAYERS = 23, 21
MORE_LAUNCHES = MappingProxyType({"none": 8, "dynamic": 6, "sliding": 6, "quantized": 46})  # per layer, by the cache
UNFUSED_LAUNCHES = 15  # more per layer, with kernel="torch"


@dataclass(frozen=True)
class Hardware:
    flops: float  # operations a second in 16 bits, dense
    bandwidth: float  # bytes a second
    memory: float  # bytes
    name: str = "your hardware"
    # Fitted on vLLM's runs, or marked as assumed; docs/cost-model.md has the method.
    flops_reached: float = 0.61  # assumed
    bandwidth_reached: float = 0.85
    pass_seconds: float = 2.7e-3
    row_seconds: float = 64e-6
    launch_seconds: float = 15e-6  # for Python and torch to start one kernel. Assumed
    token_seconds: float = 10e-9  # for each token that a row of the pass holds
    rounding_seconds: float = 12.5e-6  # of a layer's activations, to FP8
    all_reduce_seconds: float = 11.5e-6  # however few its bytes, for each doubling of the GPUs
    link_reached: float = 0.7  # assumed
    link_bandwidth: float = 32e9  # bytes a second from one GPU to the others. This is PCIe 4
    has_fp8: bool = False  # at twice the operations a second
    is_cpu: bool = False
    fused_tokens: int = 0  # a pass of up to so many is a single call, whatever its layers

    def __post_init__(self) -> None:
        for field in fields(self):
            kind = PAUSE if field.name.endswith("_seconds") else SPEED if field.type is float else None
            if kind:
                kind.checked(f"The hardware's {field.name}", getattr(self, field.name))
        whole(0).checked("The hardware's fused_tokens", self.fused_tokens)


SPEED = number("a number above 0", lambda x: 1e-30 < x < 1e30)
PAUSE = number("a number of seconds, 0 or more", lambda x: 0 <= x < 1e30)
DEVICES = MappingProxyType(
    {
        name: Hardware(teraflops * 1e12, bandwidth * 1e9, memory * GIB, name, link_bandwidth=link * 1e9, has_fp8=fp8)
        # TFLOP/s; GB/s; the GiB that CUDA reports, which are fewer than the sheet's; the link's GB/s, one way.
        for name, teraflops, bandwidth, memory, link, fp8 in [
            ("T4", 65, 320, 14.74, 16, False),
            ("L4", 121, 300, 22.0, 32, True),
            ("RTX-3090", 71, 936, 23.7, 32, False),  # with sums in float32, as torch takes them
            ("A6000", 155, 768, 47.5, 32, False),
            ("L40S", 362, 864, 44.5, 32, True),
            ("A100-40GB", 312, 1555, 39.5, 300, False),  # SXM, as are those below
            ("A100-80GB", 312, 2039, 79.2, 300, False),
            ("H100", 989, 3350, 79.2, 450, True),
            ("GH200", 989, 4000, 95.0, 450, True),
            ("H200", 989, 4800, 139.8, 450, True),
            ("B200", 2250, 7700, 178.4, 900, True),
        ]
    }
)


def find_hardware(given: Any) -> Hardware:
    if isinstance(given, Hardware):
        return given
    if isinstance(given, Mapping):
        if not {"flops", "bandwidth", "memory"} <= given.keys() <= {field.name for field in fields(Hardware)}:
            raise LabkitError(
                "Your own hardware needs flops (a second), bandwidth (bytes a second) and memory (bytes)."
            )
        return Hardware(**given)
    names = {name.lower(): name for name in [*DEVICES, THIS_MACHINE]}
    if str(given).lower() not in names:
        raise unknown("hardware", given, names.values())
    name = names[str(given).lower()]
    return this_machine() if name == THIS_MACHINE else DEVICES[name]


@cache
def this_machine() -> Hardware:
    """Measured, once. Its overhead is the time of a Llama too small to need any arithmetic."""
    device, layers, rows = pick_device(), 8, 16
    dtype = pick_dtype(None, device)
    flops, bandwidth = measure_speeds(device, dtype)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 64}
    with torch.random.fork_rng([]):
        hf: Any = LlamaForCausalLM(LlamaConfig.from_dict(sizes | {"num_hidden_layers": layers}))
    model, seconds = Model(hf.to(device, dtype).eval()), []
    for count in (1, rows):
        kernel = "stacked" if device.type == "cpu" else "auto"
        run = generate(model, [[n] for n in range(count)], max_new_tokens=24, eos_token_id=None, kernel=kernel)
        seconds.append(min(pass_.seconds for pass_ in run.trace))
    memory = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    measured = Hardware(
        flops, bandwidth, memory, THIS_MACHINE, flops_reached=0.7, bandwidth_reached=0.9, token_seconds=0
    )
    if device.type == "cpu" and "native" in routines.available():
        measured = replace(measured, fused_tokens=MOST_TOKENS)
    per_row = max(seconds[1] - seconds[0], 0) / (rows - 1)
    per_launch = seconds[0] / (LAUNCHES_AROUND_LAYERS + layers * LAUNCHES_PER_LAYER)
    is_cpu = device.type == "cpu"
    return replace(measured, pass_seconds=0, launch_seconds=per_launch, row_seconds=per_row, is_cpu=is_cpu)


def default_bits(hardware: Hardware) -> tuple[int, int]:
    """Of a weight, and of a cached number. labkit runs a CPU in float32, with weights in 16 bits where it can."""
    if not hardware.is_cpu:
        return 16, 16
    return 16 if routines.HALVING & {*routines.available()} else 32, 32
