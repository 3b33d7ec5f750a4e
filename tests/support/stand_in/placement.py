"""Which tensors are on the device, and the calls that a real one would refuse.

Every tensor is a plain CPU tensor. A mark on its storage says that it is on the device, so views, parameters and
`.data =` need no care.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from tests.support.stand_in.kernels import attention

CPU = torch.device("cpu")
READS_A_VALUE = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__", "equal", "allclose"}
SIZED_BY_VALUES = {"nonzero", "unique", "masked_select", "argwhere", "bincount"}
ANY_DEVICES = {"_has_compatible_shallow_copy_type", "is_set_to", "__set__", "view_as", "expand_as", "reshape_as"}
INDEXING = {"__getitem__", "__setitem__", "index_put_", "index_put"}
FROM_PYTHON = {"tensor", "as_tensor", "asarray", "new_tensor"}
# A pointwise call takes a CPU tensor of no dimensions beside the device's tensors. These do not.
NO_CPU_SCALARS = {"cat", "stack", "gather", "index_select", "index_copy", "index_copy_", "embedding", "searchsorted"}


def is_marked(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.layout == torch.strided and getattr(tensor.untyped_storage(), "on_stand_in", False)


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], float):
            yield from tensors_in(value)


class Placement(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "__get__":
            return self.attribute(function, *args)
        if name in ANY_DEVICES or name == "_parse_to" or function is torch.device:
            return function(*args, **kwargs)
        if name in ("to", "type_as"):
            return self.to(*args, **kwargs)
        if name in ("cpu", "cuda"):
            return self.move(args[0], name)
        if name == "get_device" and is_marked(args[0]):
            return 0
        if name in ("numpy", "__array__") and is_marked(args[0]):
            if not kwargs.get("force"):
                raise TypeError(f"can't convert {self.gpu.device} device type tensor to numpy. Use Tensor.cpu() first.")
            return self.move(args[0].detach(), CPU).numpy()
        if name == "copy_":
            if is_marked(args[0]) != is_marked(args[1]):
                self.transfer(kwargs.get("non_blocking") or args[2:] == (True,))
            return function(*args, **kwargs)
        return self.compute(function, name, args, kwargs)

    def attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name in ("device", "is_cpu", "is_cuda", "is_mps") and is_marked(tensor):
            return self.gpu.device if name == "device" else name == f"is_{self.gpu.card.kind}"
        return getter(tensor)

    def to(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(other := args[0], torch.Tensor):
            return self.move(tensor, self.gpu.device if is_marked(other) else other.device, other.dtype)
        args = [self.gpu.device if type(each) is int else each for each in args]
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        return self.move(tensor, device, dtype, non_blocking, copy)

    def move(self, tensor, device, dtype=None, non_blocking=False, copy=False):
        was_there = is_marked(tensor)
        goes_there = was_there if device is None else self.gpu.is_named(device)
        if tensor.is_meta or not (device is None or goes_there or torch.device(device).type == "cpu"):
            return tensor.to(CPU if goes_there else device, dtype)
        if was_there != goes_there:
            self.transfer(non_blocking)
        moved = tensor.to(dtype=dtype or tensor.dtype, copy=copy or was_there != goes_there)
        return self.mark(moved) if goes_there else moved

    def transfer(self, non_blocking):
        if self.gpu.capturing or not non_blocking:
            self.gpu.wait("a copy between host and device")

    def compute(self, function, name, args, kwargs):
        tensors = list(tensors_in([*args, *kwargs.values()]))
        marks = [is_marked(tensor) for tensor in tensors]
        asked = kwargs.get("device")
        if asked is None and function in _device._device_constructors() and self.gpu.is_named(_device.CURRENT_DEVICE):
            asked = self.gpu.device
        lands_there = any(marks) if asked is None else self.gpu.is_named(asked)
        if self.gpu.is_named(asked):
            kwargs = kwargs | {"device": CPU}
        if name in FROM_PYTHON:
            if name == "tensor" and asked is None and not isinstance(args[0], torch.Tensor):
                lands_there = False  # a list of the device's scalars is read back
            made = function(*args, **kwargs)
            return self.move(made, self.gpu.device if lands_there else made.device)
        generator = kwargs.get("generator")
        if generator is not None and self.gpu.is_named(generator.device) != lands_there:
            raise RuntimeError(f"Expected a generator of the tensor's device, but found '{generator.device.type}'")
        if lands_there and not self.gpu.card.has_kernels:
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        if any(marks):
            self.check(name, args, tensors, marks)
            if name == "scaled_dot_product_attention":
                return self.mark(attention(self.gpu, *args, **kwargs))
            if name == "histc" and self.gpu.card.kind == "cuda":  # only CUDA's takes integers, such as experts' numbers
                return self.mark(function(args[0].float(), *args[1:], **kwargs).to(args[0].dtype))
        result = function(*args, **kwargs)
        return self.mark(result) if lands_there else result

    def check(self, name, args, tensors, marks):
        if name in READS_A_VALUE or name in SIZED_BY_VALUES or (name == "where" and len(args) == 1):
            self.gpu.wait(name)
        if name in INDEXING:
            return self.check_indexing(*args[:3])
        on_host = [tensor for tensor, mark in zip(tensors, marks, strict=True) if not mark and not tensor.is_meta]
        in_place = name in ("__iadd__", "__imul__", "__iand__") or (name.endswith("_") and not name.endswith("__"))
        if any(tensor.ndim or name in NO_CPU_SCALARS for tensor in on_host) or (in_place and not marks[0]):
            raise self.mix_up(name)

    def check_indexing(self, tensor, index, value=None):
        indices, is_there = list(tensors_in([index])), is_marked(tensor)
        if not is_there and any(is_marked(each) and (each.ndim or each.dtype == torch.bool) for each in indices):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        if any(each.dtype == torch.bool or not each.ndim or not is_marked(each) for each in indices):
            self.gpu.wait("indexing by booleans, by a scalar tensor or by a CPU tensor")
        scatters = any(each.ndim for each in indices)  # a plain slice is filled by a copy, from any device
        if scatters and isinstance(value, torch.Tensor) and value.ndim and is_marked(value) != is_there:
            raise self.mix_up("index_put_")

    def mix_up(self, name):
        return RuntimeError(
            f"Expected all tensors to be on the same device, but {name} found {self.gpu.device} and cpu"
        )

    def mark(self, result):
        for tensor in tensors_in([result]):
            if tensor.is_cpu and tensor.layout == torch.strided:
                if self.gpu.card.kind == "mps" and tensor.dtype == torch.float64:
                    raise TypeError("Cannot convert a MPS Tensor to float64 dtype, which MPS does not support")
                tensor.untyped_storage().on_stand_in = True
        return result
