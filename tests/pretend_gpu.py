"""A pretend CUDA device, so that code for GPUs is tested on machines without one.

Values stay on the CPU, and each storage is marked as on the GPU or not. It raises where CUDA
would: on mixed devices, `.numpy()`, pinning, a CPU generator, an operation with no deterministic
kernel in the deterministic mode, and a host sync after `torch.cuda.set_sync_debug_mode("error")`.
Its streams do nothing. It has no memory limit, no Triton and no NCCL, and says nothing about speed.

    python -m tests.pretend_gpu SCRIPT [ARGUMENT ...]
    python -m tests.pretend_gpu -m foveal train ...
"""

import runpy
import sys
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GPU, CPU, aten = torch.device("cuda", 0), torch.device("cpu"), torch.ops.aten

_TORCH = str(Path(torch.__file__).parent)
_INDEXING = {aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}
_COPYING = {aten.copy_, aten._foreach_copy_, aten.set_}
_SYNCING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal}
_SYNCING |= {aten.bincount, aten._unique2}
# From the documentation of torch.use_deterministic_algorithms.
_NOT_DETERMINISTIC = {
    aten.upsample_bicubic2d_backward,
    aten._upsample_bicubic2d_aa_backward,
    aten._upsample_bilinear2d_aa_backward,
    aten._adaptive_avg_pool2d_backward,
    aten.adaptive_max_pool2d_backward,
    aten.grid_sampler_2d_backward,
}
_debug = {"sync_mode": "default", "syncs": []}


class _Stream:
    """A class, because libraries imported later use `torch.cuda.Stream | None` as a type."""

    def __init__(self, device=None):
        self.device = device

    def wait_stream(self, other):
        pass


@contextmanager
def pretend_gpu(capability=(9, 0), autocast=True, gibibytes=8):
    """Without `autocast` all arithmetic is in fp32, which a CPU is far quicker at.

    It yields a list that collects the file and line of each host sync.
    """
    import_module(
        "torch._dynamo"
    )  # It keeps the functions that it finds, so must find the real ones.

    real_autocast, real_fork_rng = torch.autocast.__init__, torch.random.fork_rng

    def start_autocast(self, device_type, dtype=None, enabled=True, cache_enabled=None):
        if device_type == "cuda":
            device_type, enabled = "cpu", enabled and autocast
        real_autocast(self, device_type, dtype, enabled, cache_enabled)

    cuda = {
        "is_available": _is_called_by_us,
        "device_count": lambda: int(_is_called_by_us()),
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "get_device_capability": lambda device=None: capability,
        "get_device_name": lambda device=None: "a pretend GPU",
        "get_device_properties": lambda device=None: SimpleNamespace(total_memory=gibibytes << 30),
        "Stream": _Stream,
        "current_stream": _Stream,
        "stream": nullcontext,
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda device=None: _sync(),
        "set_sync_debug_mode": lambda mode: _debug.update(sync_mode=mode),
        "max_memory_allocated": lambda device=None: 0,
        "memory_allocated": lambda device=None: 0,
        "reset_peak_memory_stats": lambda device=None: None,
        "default_generators": (torch.Generator(),),
    }
    with ExitStack() as stack:
        for context in (
            mock.patch.multiple(torch.Tensor, record_stream=lambda tensor, stream: None),
            mock.patch.multiple(torch.cuda, **cuda),
            mock.patch.object(torch.autocast, "__init__", start_autocast),
            mock.patch.multiple(torch.random, fork_rng=lambda *_, **__: real_fork_rng([])),
            mock.patch.object(torch, "Generator", _Generator),
            warnings.catch_warnings(),
            _Calls(),
            _Operators(),
        ):
            stack.enter_context(context)
        warnings.filterwarnings("ignore", "'pin_memory' argument is set as true")
        _debug["syncs"] = []
        yield _debug["syncs"]


def on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "on_gpu", False)


def _mark(tensor, flag=True):
    with torch._C.DisableTorchFunction():
        tensor.untyped_storage().on_gpu = flag
    return tensor


def _sync():
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith((__file__, _TORCH)):
        frame = frame.f_back
    _debug["syncs"].append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
    if _debug["sync_mode"] == "error":
        raise RuntimeError("called a synchronizing CUDA operation")


def _is_gpu(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


def _caller():
    frame = sys._getframe()
    while frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return frame


def _is_called_by_torch():
    """torch's own Python is shown the CPU, because it must agree with its C++."""
    frame = _caller()
    moves_state = frame.f_code.co_name in ("convert", "_process_value_according_to_param_policy")
    return frame.f_code.co_filename.startswith(_TORCH) and not moves_state


def _is_called_by_us():
    """Libraries are not told of the GPU, because they would remember it."""
    frame = _caller()
    package = frame.f_globals["__name__"].partition(".")[0]
    return package == "foveal" or "site-packages" not in frame.f_code.co_filename


class _Operators(TorchDispatchMode):
    """Sees every kernel, those of backward passes too."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, op.overloadpacket
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        uses_gpu = any(map(on_gpu, tensors))
        if uses_gpu:
            self._check(kind, tensors)
        result = op(*args, **kwargs)
        makes_gradient = not tensors and torch._C._current_graph_task_id() != -1
        if (uses_gpu or makes_gradient) and kind not in _COPYING:
            for leaf in tree_leaves(result):
                if isinstance(leaf, Tensor):
                    _mark(leaf)
        return result

    def _check(self, kind, tensors):
        on_host = [t for t in tensors if not on_gpu(t) and t.ndim and t.numel()]
        if kind in _INDEXING and on_gpu(tensors[0]):
            if on_host or any(t.dtype == torch.bool for t in tensors[1:]):
                _sync()
        elif kind in _SYNCING or (kind in _COPYING and on_host):
            _sync()
        elif on_host:
            raise RuntimeError(f"Expected all tensors to be on the same device in {kind}")
        if kind in _NOT_DETERMINISTIC and torch.are_deterministic_algorithms_enabled():
            raise RuntimeError(f"{kind.__name__} does not have a deterministic implementation")


class _Calls(TorchFunctionMode):
    """Sees the calls that name a device, or ask for one."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        is_method = bool(args) and isinstance(args[0], Tensor)
        is_on_gpu = is_method and on_gpu(args[0])
        if is_on_gpu and name == "__get__" and not _is_called_by_torch():
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
            if (attribute := getattr(func.__self__, "__name__", "")) in answers:
                return answers[attribute]
        if is_on_gpu and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy.")
        if is_on_gpu and name == "tolist":
            _sync()
        if is_method and name == "pin_memory":
            if is_on_gpu:
                raise RuntimeError("cannot pin 'torch.cuda.FloatTensor'")
            return args[0].clone()
        if is_method and name in ("to", "cpu", "cuda"):
            return _move(name, *args, **kwargs)
        if _is_gpu(kwargs.get("device")):
            generator = kwargs.get("generator")
            if generator is not None and not getattr(generator, "on_gpu", False):
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
            if name in ("tensor", "as_tensor"):
                _sync()  # A blocking copy from pageable memory.
            return _mark(func(*args, **kwargs | {"device": CPU}))
        result = func(*args, **kwargs)
        return _mark(result) if is_on_gpu and name in ("__deepcopy__", "new_tensor") else result


def _move(method, tensor, *rest, device=None, non_blocking=False, **options):
    target = {"cpu": CPU, "cuda": GPU}.get(method, device)
    for each in rest:
        if isinstance(each, Tensor):
            target, options["dtype"] = GPU if on_gpu(each) else CPU, each.dtype
        elif isinstance(each, torch.dtype):
            options["dtype"] = each
        elif isinstance(each, str | torch.device):
            target = each
    result = Tensor.to(tensor, **options) if options else tensor
    if target is None or _is_gpu(target) == on_gpu(tensor):
        return result
    if _is_called_by_torch() and not _is_gpu(target):
        return result
    if not non_blocking:
        _sync()
    return _Move.apply(result, _is_gpu(target))


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, to_gpu):
        ctx.was_on_gpu = on_gpu(tensor)
        return _mark(tensor.clone(), to_gpu)

    @staticmethod
    def backward(ctx, gradient):
        return _mark(gradient.clone(), ctx.was_on_gpu), None


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.on_gpu = _is_gpu(device)
        return generator

    def __init__(self, device="cpu"): ...


if __name__ == "__main__":
    is_module = sys.argv[1] == "-m"
    sys.argv = sys.argv[1 + is_module :]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    with pretend_gpu(autocast=False):
        (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
