"""Chooses an operator's backend, falls back if Triton fails, and checks the inputs."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from foveal.errors import InputError, first_line

Backend: TypeAlias = Literal["reference", "numba", "triton"]
Choice: TypeAlias = Backend | Literal["triton_or_reference"]
Result = TypeVar("Result")
SelfTest: TypeAlias = Callable[
    [Backend, torch.device, torch.dtype], tuple[Tensor, Sequence[Tensor]]
]

SELF_TESTS: dict[str, SelfTest] = {}
"""For each operator, a small call that returns its output and inputs, to compare backends on."""

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_self_test_results: dict[tuple[str, torch.device, torch.dtype], bool] = {}
_fallen_back: set[tuple[str, torch.device]] = set()


def choose_backend(operator: str, asked: Backend | None, like: Tensor) -> Choice:
    device = like.device
    if asked is not None:
        if asked not in ("reference", "numba", "triton"):
            raise InputError(f"There is no backend '{asked}'. Use reference, numba or triton.")
        if asked == "numba" and device.type != "cpu":
            raise InputError(f"The numba backend runs on the CPU, but the input is on {device}.")
        if asked == "triton" and like.dtype == torch.float64:
            raise InputError("The triton backend takes float32, bfloat16 and float16.")
        if asked != "reference" and _is_transformed():
            raise InputError("Under torch.func or forward-mode derivatives, use the reference.")
        return asked
    is_exporting = torch.compiler.is_exporting() or torch.jit.is_tracing()
    if is_exporting or like.numel() == 0 or _is_transformed():
        return "reference"
    if device.type in ("cpu", "meta"):
        return "numba"
    if device.type != "cuda":
        _warn_of_no_kernel(operator, device)
    elif like.dtype != torch.float64 and triton_passes_self_test(operator, device, like.dtype):
        return "triton_or_reference"
    return "reference"


def launch(
    operator: str,
    choice: str,
    like: Tensor,
    kernel: Callable[[str], Result],
    reference: Callable[[], Result],
) -> Result:
    """Run a backend's kernel, or the reference once a Triton kernel chosen by default has failed.

    Triton compiles anew for other windows, alignments and sizes, so the self-test cannot cover
    every call. The switch is made within the custom operator, so that compiled graphs make it too,
    and a checkpointed block saves the same tensors when it is recomputed.
    """
    with torch.cuda.device_of(like):
        if choice != "triton_or_reference":
            return kernel(choice)
        if (operator, like.device) not in _fallen_back:
            try:
                return kernel("triton")
            except Exception as error:  # A compiler can fail in any way.
                _warn_or_raise(operator, like.device, error)
                _fallen_back.add((operator, like.device))
        return reference()


def _warn_or_raise(operator: str, device: torch.device, error: Exception) -> None:
    """Warn of the fallback, unless memory ran out: the reference would only need more."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in str(error):
        raise error
    warnings.warn(
        f"The Triton kernel of {operator} is not used on {device}: {first_line(error)}. "
        "Falling back to plain PyTorch, which is much slower.",
        stacklevel=3,
    )


@torch.compiler.assume_constant_result
def _warn_of_no_kernel(operator: str, device: torch.device) -> None:
    if (operator, device) not in _fallen_back:
        _fallen_back.add((operator, device))
        warnings.warn(
            f"{operator} has no kernel for {device.type}, so it runs in plain PyTorch, which is "
            "much slower. The CPU may be faster.",
            stacklevel=4,
        )


def _is_transformed() -> bool:
    """Detect torch.func and forward-mode AD, under which a custom operator silently gives zeros."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


@torch.compiler.assume_constant_result
def triton_passes_self_test(operator: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Compare the Triton kernels with the reference, once for each device and dtype."""
    key = (operator, device, dtype)
    if key not in _self_test_results:
        try:
            ours, expected = (
                _run_self_test(operator, backend, device, dtype)
                for backend in ("triton", "reference")
            )
            tolerance = 1e-3 if dtype == torch.float32 else 3e-2
            for found, wanted in zip(ours, expected, strict=True):
                if not (found - wanted).abs().max() <= tolerance * wanted.abs().max():
                    raise ArithmeticError("its results differ from the reference's")
            _self_test_results[key] = True
        except Exception as error:  # A compiler can fail in any way.
            _warn_or_raise(operator, device, error)
            _self_test_results[key] = False
    return _self_test_results[key]


def _run_self_test(
    operator: str, backend: Any, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    # The first call may come in any mode, or from within a checkpointed block, which must not
    # see these tensors among its own.
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), unhooked:
        output, inputs = SELF_TESTS[operator](backend, device, dtype)
        gradients = torch.autograd.grad(output, inputs, output.detach().sign() / 16)
    return [tensor.detach().float() for tensor in (output, *gradients)]


def self_test_inputs(
    device: torch.device, dtype: torch.dtype, *shapes: tuple[int, ...]
) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(s, generator=generator, device="cpu").to(device, dtype).requires_grad_()
        for s in shapes
    ]


def check_tensors(operator: str, tensors: dict[str, Any]) -> None:
    device = getattr(next(iter(tensors.values())), "device", None)
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.dtype not in _FLOATS:
            kind = getattr(tensor, "dtype", type(tensor).__name__)
            raise InputError(f"{operator}: {name} must be a floating-point tensor, not {kind}.")
        if tensor.device != device:
            raise InputError(f"{operator}: {name} is on {tensor.device}, not on {device}.")


def check_shape(operator: str, name: str, tensor: Tensor, **sizes: int | None) -> None:
    """Raise unless the tensor has these sizes. None matches any size."""
    if tensor.ndim != len(sizes) or any(
        size is not None and size != found
        for size, found in zip(sizes.values(), tensor.shape, strict=True)
    ):
        wanted = ", ".join(
            axis if size is None else f"{axis}={size}" for axis, size in sizes.items()
        )
        raise InputError(f"{operator}: {name} has shape {tuple(tensor.shape)}, not ({wanted}).")


def working_dtype(like: Tensor) -> torch.dtype:
    return torch.float64 if like.dtype == torch.float64 else torch.float32


def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Make a tensor contiguous and of this dtype. Even a `to` that does nothing is a slow call."""
    return (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()


def differentiable_gradients(
    reference: Callable[[list[Tensor]], Tensor], inputs: Sequence[Tensor], grad_output: Tensor
) -> list[Tensor | None]:
    """Differentiate the reference with create_graph, as the kernels have no second derivative."""
    # Aliases make these partial derivatives even where one input was computed from another.
    aliases = [tensor.view_as(tensor) for tensor in inputs]
    wanted = [alias for alias in aliases if alias.requires_grad]
    output = reference(aliases)
    found = iter(
        torch.autograd.grad(output, wanted, grad_output, create_graph=True, allow_unused=True)
    )
    return [next(found) if alias.requires_grad else None for alias in aliases]


def reference_gradients(
    reference: Callable[[list[Tensor]], Tensor], inputs: list[Tensor], grad_output: Tensor
) -> list[Tensor]:
    """Differentiate the reference inside a custom operator, where autograd records nothing."""
    gradients: list[Tensor] = torch.func.vjp(reference, inputs)[1](grad_output)[0]
    return gradients


def typed_like(gradients: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Give gradients the dtypes and strides that `gradient_shapes` declares."""
    return [dense(g, x.dtype) for g, x in zip(gradients, inputs, strict=True)]


def gradient_shapes(inputs: list[Tensor], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs]
