"""Building native.c for this processor, and its matrix product. Without Linux and gcc, the other kernels serve."""

import ctypes
import math
import mmap
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from ctypes import c_int64, c_void_p
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import xxhash

from labkit.errors import LabkitError, describe
from labkit.foundation.files import cache_folder, write_atomically
from labkit.foundation.notebook import notice
from labkit.foundation.quantization.layers import QuantizedLinear
from labkit.foundation.quantization.storage import Words, in_panels

SOURCE = Path(__file__).with_suffix(".c")
FLAGS = ("-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-fwrapv", "-shared", "-fPIC")


class MatrixFields(ctypes.Structure):
    _fields_ = [(name, c_void_p) for name in ("weights", "bias")] + [
        (name, c_int64) for name in ("inputs", "outputs", "bits", "panel_bytes", "group")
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


class Arena:
    """Zeroed memory for matrices, end to end. So it can lie in large pages, which are read faster."""

    def __init__(self, size: int = 0) -> None:
        self.size = size  # may be too large, since only the part that is written takes memory
        self.memory: Any = b""
        self.used = 0

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        count = math.prod(shape)
        if self.used + count * dtype.itemsize > len(self.memory):
            self.memory, self.used = mmap.mmap(-1, max(count * dtype.itemsize, self.size), flags=mmap.MAP_PRIVATE), 0
            with suppress(OSError):  # not every system has them
                self.memory.madvise(mmap.MADV_HUGEPAGE)
        first, self.used = self.used, self.used + count * dtype.itemsize
        return torch.frombuffer(self.memory, dtype=dtype, count=count, offset=first).view(shape)


class Matrix:
    """Linear layers that read the same input, as native.c takes them. Quantized weights are read where they lie."""

    def __init__(self, *layers: Any, arena: Arena | None = None) -> None:
        native = library()
        assert isinstance(native, ctypes.CDLL)
        self.multiply, panel = native.linear, native.panel_size()
        self.inputs, self.outputs = layers[0].in_features, sum(layer.out_features for layer in layers)
        panels = math.ceil(self.outputs / panel)
        if isinstance(layers[0], QuantizedLinear):
            self.kept = _end_to_end([layer.stored for layer in layers], panel)  # type: ignore[misc]
            self.bits, group, weights = layers[0].stored.bits, layers[0].stored.group_size, []
        else:
            weights, group = [layer.weight.detach().contiguous() for layer in layers], 0
            self.bits = 16 if all(native.fits_16_bits(each.data_ptr(), each.numel()) for each in weights) else 32
            self.kept = [(arena or Arena()).empty((panels, self.inputs, panel * self.bits // 8), torch.uint8)]
        biases = [layer.bias.detach() for layer in layers if layer.bias is not None]
        self.bias = F.pad(torch.cat(biases), (0, -self.outputs % panel)) if biases else None
        pointers = (self.kept[0].data_ptr(), None if self.bias is None else self.bias.data_ptr())
        self.fields = MatrixFields(*pointers, self.inputs, self.outputs, self.bits, self.kept[0][0].nbytes, group)
        self.address = ctypes.addressof(self.fields)
        if weights:
            rows = np.concatenate([each.data_ptr() + 4 * self.inputs * np.arange(len(each)) for each in weights])
            native.pack(self.address, rows.ctypes.data, torch.get_num_threads())

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if x.dtype != torch.float32 or x.shape[-1] != self.inputs or not x.is_cpu:  # C would read it regardless
            raise RuntimeError(f"Expected float32 [..., {self.inputs}] on a CPU, not {x.dtype} {list(x.shape)}.")
        x, y = x.contiguous(), x.new_empty(*x.shape[:-1], self.outputs)
        self.multiply(self.address, x.data_ptr(), y.data_ptr(), x.numel() // self.inputs, torch.get_num_threads())
        return y


def _end_to_end(parts: list[Words], panel: int) -> list[torch.Tensor]:
    """Their words in panels, without a gap. `quantize` has laid them out so, unless one ends within a panel."""
    words = [part.words.detach() for part in parts]
    are_panels = all(each.shape[-1] == panel and each.is_contiguous() for each in words)
    follow = all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in pairwise(words))
    if are_panels and follow and not any(part.outputs % panel for part in parts[:-1]):
        return words
    return [in_panels(torch.cat([part.lines(slice(None)) for part in parts]), panel)]
