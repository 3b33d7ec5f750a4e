"""Building native.c for this processor, and its matrix product. Without Linux and gcc, the other kernels serve."""

import ctypes
import mmap
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from ctypes import c_int64, c_void_p
from functools import cache
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import nn

from labkit.errors import LabkitError, describe
from labkit.foundation.files import cache_folder, write_atomically
from labkit.foundation.notebook import notice

SOURCE = Path(__file__).with_suffix(".c")
FLAGS = ("-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-fwrapv", "-shared", "-fPIC")


class MatrixFields(ctypes.Structure):
    _fields_ = [(name, c_void_p) for name in ("weights", "scale", "bias")] + [
        (name, c_int64) for name in ("inputs", "outputs", "bits")
    ]


@cache
def library() -> ctypes.CDLL | str:
    """Or why there is none. Built once for each kind of processor, since a home folder may be shared by several."""
    if sys.platform != "linux" or sys.byteorder != "little" or not shutil.which("gcc"):
        return "it needs Linux and gcc"
    try:
        loaded = ctypes.CDLL(str(_built()))
    except subprocess.CalledProcessError as error:
        return f"gcc failed ({' '.join(error.stderr.split())[-160:]})"
    except (OSError, LabkitError) as error:
        return f"it could not be built or loaded: {describe(error)}"
    loaded.fits_16_bits.argtypes = (c_void_p, c_int64)
    loaded.pack.argtypes = loaded.llama.argtypes = (c_void_p, c_void_p, c_int64)
    loaded.linear.argtypes = (c_void_p, c_void_p, c_void_p, c_int64, c_int64)
    return loaded


def _built() -> Path:
    """Loading a damaged library kills the process. So the file ends in a digest of the rest, which a loader ignores."""
    lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    recipe = xxhash.xxh3_64_hexdigest(SOURCE.read_bytes() + f"{FLAGS} {features}".encode())
    path = cache_folder() / f"native-{recipe}.so"
    stored = path.read_bytes() if path.exists() else b""
    if stored[-8:] != xxhash.xxh3_64_digest(stored[:-8]):
        with notice("Compiling labkit's CPU kernel, once."), tempfile.TemporaryDirectory() as folder:
            built = Path(folder) / path.name
            command = ["gcc", *FLAGS, str(SOURCE), "-o", str(built), "-lm"]
            subprocess.run(command, check=True, capture_output=True, encoding="utf-8", errors="replace")
            code = built.read_bytes()
            write_atomically(path, code + xxhash.xxh3_64_digest(code))
    return path


def _zeroed_bytes(count: int) -> torch.Tensor:
    memory = mmap.mmap(-1, count, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # large pages are read faster, where the system has them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class Matrix:
    """Linear layers that read the same input, packed for native.c. `rounded` keeps 8 bits a weight, which is lossy."""

    def __init__(self, *layers: nn.Linear, rounded: bool = False) -> None:
        native = library()
        assert isinstance(native, ctypes.CDLL)
        self.multiply = native.linear
        weights = [layer.weight.detach().contiguous() for layer in layers]
        self.inputs, self.outputs = weights[0].shape[1], sum(map(len, weights))
        halves = all(native.fits_16_bits(weight.data_ptr(), weight.numel()) for weight in weights)
        self.bits = 8 if rounded else 16 if halves else 32
        padded = self.outputs + -self.outputs % native.panel_size()
        self.weights = _zeroed_bytes(padded * self.inputs * self.bits // 8)
        self.scale, self.bias = weights[0].new_ones(padded), weights[0].new_zeros(padded)
        if layers[0].bias is not None:
            self.bias[: self.outputs] = torch.cat([layer.bias.detach() for layer in layers])
        pointers = (tensor.data_ptr() for tensor in (self.weights, self.scale, self.bias))
        self.fields = MatrixFields(*pointers, self.inputs, self.outputs, self.bits)
        self.address = ctypes.addressof(self.fields)
        rows = np.concatenate([each.data_ptr() + 4 * self.inputs * np.arange(len(each)) for each in weights])
        native.pack(self.address, rows.ctypes.data, torch.get_num_threads())

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if x.dtype != torch.float32 or x.shape[-1] != self.inputs or not x.is_cpu:  # C would read it regardless
            raise RuntimeError(f"Expected float32 [..., {self.inputs}] on a CPU, not {x.dtype} {list(x.shape)}.")
        x, y = x.contiguous(), x.new_empty(*x.shape[:-1], self.outputs)
        self.multiply(self.address, x.data_ptr(), y.data_ptr(), x.numel() // self.inputs, torch.get_num_threads())
        return y
