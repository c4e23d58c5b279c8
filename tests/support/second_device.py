"""A second device simulated on the CPU, which `--cuda-device 0` then stands for.

As on a GPU, an operation that mixes devices raises, and the host must wait to read a value.
Autocast follows CUDA's rules, TF32 rounds a product's factors, and as on Apple's GPUs there is no
float64. It uses torch's private interfaces, and says nothing about CUDA's kernels.
"""

import contextlib
import functools
import re
import sys
import traceback
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from allennlp.common.util import int_to_device
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

aten = torch.ops.aten
NAME = "simulated"
DEVICE, CPU = torch.device("privateuseone", 0), torch.device("cpu")  # registering renames it
CPU_KERNELS = {"mkl", "mkldnn", "onednn", "quantized"}
COPIES = {aten._to_copy, aten.copy_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
PRODUCTS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm}  # Their last two arguments are the factors.
WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class DeviceTensor(torch.Tensor):
    """Claims to be on `DEVICE`, and holds its values in the CPU tensor `inner`."""

    def __new__(cls, inner):
        shape = {"layout": inner.layout, "dtype": inner.dtype, "device": DEVICE}
        if not inner.is_sparse:
            shape.update(strides=inner.stride(), storage_offset=inner.storage_offset())
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape, **shape)
        tensor.inner = inner
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return SecondDevice().__torch_dispatch__(operation, types, args, kwargs)

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.inner.data_ptr()

    def __reduce_ex__(self, protocol):
        return self.inner.__reduce_ex__(protocol)

    def __repr__(self):
        return f"DeviceTensor({self.inner})"

    def __format__(self, spec):
        return format(self.inner, spec)


class DeviceGenerator(torch.Generator):
    """Stands in for `torch.Generator`, and remembers which ones were made for the device."""

    made = {}

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        if torch.device(device).type == NAME:
            self.made[self._cdata] = self


class SecondDevice(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = Counter()  # on the device, by name
        self.products = Counter()  # of two matrices on the device, by type or "tf32"
        self.host_products = Counter()  # matrix products that stayed on the CPU, by source line
        self.reads = Counter()  # times that the host waited for the device, by source line

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.overloadpacket
        with self:  # In inference mode, operations such as `to` and `item` arrive whole.
            if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        tensors = _tensors_in((args, kwargs))
        from_device = any(isinstance(tensor, DeviceTensor) for tensor in tensors)
        asked = args[0].device if name is aten.copy_ else kwargs.get("device")
        to_device = from_device if asked is None else asked.type == NAME
        if not (from_device or to_device):
            if name in PRODUCTS:
                self.host_products[_calling_line()] += 1
            return operation(*args, **kwargs)

        self.operations[name.__name__] += 1
        if operation.namespace in CPU_KERNELS:
            raise RuntimeError(f"{operation} exists only on the CPU, not on the second device.")
        if from_device and name not in COPIES:
            _refuse_host_tensors(operation, args[:1] + args[2:] if name in INDEXING else tensors)
        generator = kwargs.get("generator")
        if generator is not None and generator._cdata not in DeviceGenerator.made:
            raise RuntimeError(f"{operation} got the CPU's generator for the second device.")
        if _waits(operation, args, kwargs) or (name in COPIES and not to_device):
            self.reads[_calling_line()] += 1

        plain_args, plain_kwargs = _mapped(DeviceTensor, lambda t: t.inner, (args, kwargs))
        if "device" in kwargs:
            plain_kwargs["device"] = CPU
        if name in PRODUCTS:
            kind = str(args[-1].dtype).split(".")[1]
            if kind == "float32" and torch.backends.cuda.matmul.fp32_precision == "tf32":
                kind, plain_args = "tf32", (*plain_args[:-2], *map(_in_tf32, plain_args[-2:]))
            self.products[kind] += name is not aten.bmm
        result = operation(*plain_args, **plain_kwargs)
        if not to_device or result is None:
            return result
        if any(tensor.dtype == torch.float64 for tensor in _tensors_in(result)):
            raise TypeError(f"{operation} gives float64, which the second device lacks.")
        # A view of an ordinary tensor is an ordinary tensor, in inference mode too.
        inference = args[0].is_inference() if operation.is_view else None
        with contextlib.nullcontext() if inference is None else torch.inference_mode(inference):
            result = _mapped(torch.Tensor, DeviceTensor, result)
        if any(tensor.is_sparse for tensor in tensors):
            return args[0] if operation._schema.is_mutable else result
        return return_and_correct_aliasing(operation, args, kwargs, result)


def _mapped(kind, change, value):
    """With each `kind` in it changed. torch's pytrees would take half of the simulation's time."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, (list, tuple)):
        return type(value)([_mapped(kind, change, each) for each in value])
    if isinstance(value, dict):
        return {key: _mapped(kind, change, each) for key, each in value.items()}
    return value


def _tensors_in(value):
    tensors = []
    _mapped(torch.Tensor, tensors.append, value)
    return tensors


def _in_tf32(factor):
    """Rounded to the nearest number without the last 13 bits."""
    return ((factor.view(torch.int32) + (1 << 12)) & -(1 << 13)).view(torch.float32)


def _refuse_host_tensors(operation, arguments):
    """A GPU accepts numbers from the host as operands, but no other tensor."""
    for index, tensor in enumerate(arguments):
        if torch.is_tensor(tensor) and not isinstance(tensor, DeviceTensor):
            if tensor.dim() or (index == 0 and operation._schema.is_mutable):
                raise RuntimeError(f"{operation} got tensors on the CPU and the second device.")


def _waits(operation, args, kwargs):
    """Whether the result or its shape depends on values that only the device has."""
    if operation.overloadpacket in INDEXING:
        return any(isinstance(i, DeviceTensor) and i.dtype == torch.bool for i in args[1])
    return bool(WAITING_TAGS & set(operation.tags)) and "output_size" not in kwargs


def _calling_line():
    for frame, line in traceback.walk_stack(None):
        path = Path(frame.f_code.co_filename)
        if "allennlp_t5heads" in path.parts[-3:-1]:
            return f"{path.parent.name}/{path.name}:{line}"
    return "outside the package"


@functools.lru_cache(maxsize=None)
def _register_once():
    backend_registration._setup_privateuseone_for_python_backend(NAME)
    module = getattr(torch, NAME)
    # A device cannot be taken back, so it tells the other tests that it is absent.
    module.is_available, module.device_count = lambda: False, lambda: 0
    module.get_amp_supported_dtype = lambda: [torch.bfloat16]
    module.get_rng_state = lambda device=None: torch.get_rng_state()
    module.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    module.device = lambda device: contextlib.nullcontext()
    module.rules = torch.library.Library("_", "IMPL")
    module.rules.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    module.casts = torch.library.Library("aten", "IMPL")
    # torch's header lists the operations that CUDA's autocast changes, under a macro for each rule.
    header = Path(torch.__file__).with_name("include") / "ATen" / "autocast_mode.h"
    for rule in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
        macro = header.read_text().split(f"#define AT_FORALL_{rule}(_)")[1].split("\n\n")[0]
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", macro):
            operation = getattr(getattr(aten, name), overload or "default")
            cast = functools.partial(_autocast, rule, operation)
            module.casts.impl(operation, cast, "AutocastPrivateUse1")


def _autocast(rule, operation, *args, **kwargs):
    leaves = [leaf for leaf in _tensors_in((args, kwargs)) if isinstance(leaf, DeviceTensor)]
    is_wide = rule.startswith("FP32") or (
        rule == "PROMOTE" and any(leaf.dtype == torch.float32 for leaf in leaves)
    )
    dtype = torch.float32 if is_wide else torch.get_autocast_dtype(NAME)
    key = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
    with torch._C._ExcludeDispatchKeyGuard(key):
        args, kwargs = _mapped(
            DeviceTensor, lambda t: t.to(dtype) if t.is_floating_point() else t, (args, kwargs)
        )
        return operation(*args, **kwargs)


def _device_of(number):
    if isinstance(number, torch.device):
        return number
    return DEVICE if number >= 0 else CPU


def _move(module, *_):
    """`Module.cuda`: the parameters stay the same objects, so that tied ones stay tied."""
    with mock.patch("torch.__future__._swap_module_params_on_conversion", True):
        return module.to(DEVICE)


@contextlib.contextmanager
def float32_products_in(precision):
    """As a program would choose. torch's setting can be assigned, but not patched."""
    torch.backends.cuda.matmul.fp32_precision = precision
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"


@contextlib.contextmanager
def second_device():
    _register_once()
    with contextlib.ExitStack() as stack:
        for module in list(sys.modules.values()):
            if getattr(module, "__dict__", {}).get("int_to_device") is int_to_device:
                if module is not sys.modules[__name__]:
                    stack.enter_context(mock.patch.object(module, "int_to_device", _device_of))
        stack.enter_context(mock.patch(f"torch.{NAME}.is_available", lambda: True))
        stack.enter_context(mock.patch("torch.cuda.device_count", lambda: 1))
        stack.enter_context(mock.patch("torch.nn.Module.cuda", _move))
        stack.enter_context(mock.patch("torch.Generator", DeviceGenerator))
        # Without these two, `torch.tensor` and the backward pass would go round the mode.
        stack.callback(torch._C._set_only_lift_cpu_tensors, False)
        torch._C._set_only_lift_cpu_tensors(True)
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield stack.enter_context(SecondDevice())
