"""A pretend accelerator: whole jobs run on real CPU values, under a device's rules.

Storages are tagged as being on the device. Calls then raise where CUDA's would, and each one at
which the CPU would wait for the device is noted. It shows nothing of kernels, rounding or speed.

    with Pretend() as device:
        run(folder, device="cuda")
    device.waits  # the lines that waited

`python pretend.py SCRIPT ARGUMENT...` runs a script in the same way.
"""

import os
import runpy
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__contains__"}
READS |= {"__format__", "__repr__", "equal", "allclose", "is_nonzero"}
SIZED_BY_VALUES = {"nonzero", "argwhere", "unique", "unique_consecutive", "bincount", "isin"}
SIZED_BY_VALUES |= {"masked_select", "repeat_interleave"}
CHECKED_SOLVERS = {f"linalg_{name}" for name in ("svd", "svdvals", "eigh", "eigvalsh", "solve")}
CHECKED_SOLVERS |= {f"linalg_{name}" for name in ("inv", "pinv", "cholesky", "lstsq")}
WAITING = READS | SIZED_BY_VALUES | CHECKED_SOLVERS
MOVES = {"to", "cpu", "cuda", "type_as"}
SHAPE_ONLY = {"expand_as", "view_as", "reshape_as", "_has_compatible_shallow_copy_type", "__set__"}
CPU = torch.device("cpu")


class DeviceError(RuntimeError):
    pass


def is_on_device(tensor):
    with torch._C.DisableTorchFunction():
        lazy = torch.nn.parameter.is_lazy(tensor)
        return not lazy and getattr(tensor.untyped_storage(), "pretend", False)


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = [*value.values()]
    return [t for v in value for t in tensors_in(v)] if isinstance(value, list | tuple) else []


class Pretend(TorchFunctionMode):
    """`kind` is "cuda", or "mps", which has no float64. `free` is its memory, in bytes."""

    def __init__(self, kind="cuda", free=2**34):
        super().__init__()
        self.device, self.free, self.waits = torch.device(kind, 0), free, []
        self._pid, self._patches = os.getpid(), ExitStack()

    def __enter__(self):
        answers = {"backends.mps.is_available": True}
        if self.device.type == "cuda":
            answers = {
                "cuda.is_available": True,
                "cuda.device_count": 1,
                "cuda.current_device": 0,
                "cuda.get_device_name": "a pretend device",
                "cuda.mem_get_info": (self.free, self.free),
                "cuda.memory_reserved": 0,
                "cuda.memory_allocated": 0,
                "cuda.max_memory_allocated": 0,
                "cuda.is_bf16_supported": True,
                "cuda.is_current_stream_capturing": False,
                "accelerator.current_stream": SimpleNamespace(is_capturing=lambda: False),
                "cuda.get_rng_state": torch.zeros(16, dtype=torch.uint8),
                **dict.fromkeys(("cuda.set_rng_state", "cuda.set_device", "cuda.synchronize")),
            }
        for name, answer in answers.items():
            self._patches.enter_context(mock.patch(f"torch.{name}", lambda *_, a=answer, **k: a))
        return super().__enter__()

    def __exit__(self, *failure):
        self._patches.close()
        return super().__exit__(*failure)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        given = tensors_in([args, kwargs])
        there = [t for t in given if is_on_device(t)]
        if there and os.getpid() != self._pid:
            raise DeviceError("a forked process can't use the device")
        if name in MOVES:
            return self._move(name, *args, **kwargs)
        if name == "pin_memory" and not there:
            return args[0]
        if name != "_parse_to" and kwargs.get("device") is not None:
            return self._make(func, name, args, kwargs, there)
        if not there:
            return func(*args, **kwargs)
        if name == "__get__":
            places = {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}
            if (attribute := getattr(func.__self__, "__name__", "")) in places:
                return places[attribute]
        self._check(name, args, kwargs, given, there)
        result = func(*args, **kwargs)
        if name in SHAPE_ONLY or name == "copy_":
            return result
        return self._tagged(result)

    def _check(self, name, args, kwargs, given, there):
        if name in ("numpy", "__array__", "pin_memory") and not kwargs.get("force"):
            raise DeviceError(f"{name} needs a tensor on the CPU")
        if kwargs.get("generator") is not None:
            raise DeviceError(f"{name} on the device was given the CPU's generator")
        here = [t for t in given if not is_on_device(t)]
        if name in SHAPE_ONLY:
            return
        if name == "copy_":
            if here and not kwargs.get("non_blocking"):
                self._wait()
        elif name in ("__getitem__", "__setitem__"):
            self._check_index(*args)
        elif name in WAITING and not here:
            self._wait()
        elif here:  # the CPU's scalars may be operands, but not be stacked or written to
            writes = name.endswith("_") and not name.endswith("__") and not is_on_device(given[0])
            if writes or name in ("cat", "stack") or any(t.ndim for t in here):
                raise DeviceError(f"{name} was given tensors on two devices")

    def _check_index(self, tensor, index, value=None):
        indices = tensors_in(index)
        parts = index if isinstance(index, tuple) else (index,)
        is_gather = any(t.ndim for t in indices) or any(isinstance(p, list) for p in parts)
        if not is_on_device(tensor) and any(is_on_device(t) and t.ndim for t in indices):
            raise DeviceError("a tensor on the CPU was indexed by one on the device")
        crosses = isinstance(value, Tensor) and is_on_device(value) != is_on_device(tensor)
        if crosses and is_gather and value.ndim:
            raise DeviceError("an indexed assignment was given tensors on two devices")
        sent = any(not is_on_device(t) and t.ndim for t in indices)
        read = any(is_on_device(t) and (t.dtype == torch.bool or not t.ndim) for t in indices)
        if crosses or sent or read or any(isinstance(p, list) for p in parts):
            self._wait()

    def _move(self, name, tensor, *args, **kwargs):
        """Copies in either direction wait, unless they are sent with `non_blocking`."""
        was_there = goes_there = is_on_device(tensor)
        non_blocking, words = kwargs.pop("non_blocking", False), []
        for word in (*args, kwargs.pop("device", None)):
            if isinstance(word, Tensor):
                goes_there, kwargs["dtype"] = is_on_device(word), word.dtype
            elif isinstance(word, bool):
                non_blocking = word
            elif isinstance(word, str | int | torch.device):
                goes_there = self._means_device(word)
            elif word is not None:
                words.append(word)
        goes_there = {"cpu": False, "cuda": True}.get(name, goes_there)
        if was_there != goes_there:
            kwargs["copy"] = True
            if was_there and non_blocking:
                raise DeviceError("a copy to the CPU that doesn't wait may be read too early")
            if not non_blocking:
                self._wait()
        result = tensor.to(*words, **kwargs)
        return self._tagged(result) if goes_there else result

    def _make(self, func, name, args, kwargs, there):
        goes_there = self._means_device(kwargs["device"])
        if goes_there and kwargs.get("generator") is not None:
            raise DeviceError(f"{name} on the device was given the CPU's generator")
        result = func(*args, **kwargs | {"device": CPU})
        if name in ("tensor", "as_tensor", "asarray") and goes_there != bool(there):
            result = result.clone()
            self._wait()
        return self._tagged(result) if goes_there else result

    def _means_device(self, word):
        kind = "cuda" if isinstance(word, int) else torch.device(word).type
        if kind not in ("cpu", self.device.type):
            raise DeviceError(f"there is no {word}")
        return kind != "cpu"

    def _tagged(self, result):
        for tensor in tensors_in(result):
            if tensor.dtype == torch.float64 and self.device.type == "mps":
                raise DeviceError("mps has no float64")
            tensor.untyped_storage().pretend = True
        return result

    def _wait(self):
        frame = sys._getframe()
        while frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", __name__):
            if frame.f_back is None:
                break
            frame = frame.f_back
        self.waits.append(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}")


if __name__ == "__main__":
    sys.argv = sys.argv[1:]
    with Pretend():
        runpy.run_path(sys.argv[0], run_name="__main__")
