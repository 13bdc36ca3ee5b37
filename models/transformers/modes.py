"""The torch function modes that a transformers model's own code runs under.

In place of each matrix the model has a *placeholder*: float32 and of its shape, but with one NaN for memory. A mode
knows it by its address, and does the product that it was passed to. So any kind of module may make the call.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shoal.models.transformers.attention import attend

WeightUseKind = Literal["linear", "transposed", "lookup"]  # how a matrix is used

_OPPOSITE: dict[WeightUseKind, WeightUseKind] = {"linear": "transposed", "transposed": "linear"}
_FLIPPING = (vars(torch._C.TensorBase)["T"].__get__, Tensor.t)
_PRODUCTS = {"matmul", "__matmul__", "mm"}
_VIEWS = {"float", "to", "type", "__getitem__"}  # calls that may return a placeholder again
_METADATA_CALLS = {"__get__", "size", "dim", "numel", "__len__", "is_floating_point"}
# On the CPU, the last few numbers of these functions go through scalar code, which rounds in another way.
_ELEMENTWISE = {
    "sigmoid",
    "silu",
    "gelu",
    "softplus",
    "mish",
    "log_sigmoid",
    "tanh",
    "exp",
    "expm1",
    "log",
    "cos",
    "sin",
}
_VECTOR_MULTIPLE = 64


class WeightLocation(NamedTuple):
    """Which weight a placeholder stands for."""

    name: str
    expert: int  # within a stack, or else 0


class WeightUse(NamedTuple):
    """One product with a matrix, or one lookup in it."""

    kind: WeightUseKind
    weight: Tensor
    x: Tensor
    bias: Tensor | None = None


def new_placeholder(shape: torch.Size, device: torch.device) -> Tensor:
    """Returns a placeholder of that shape. In a stack, each matrix has an address of its own."""
    stacked = len(shape) == 3
    numbers = torch.full((shape[0] if stacked else 1,), torch.nan, device=device)
    return numbers.as_strided(shape, (int(stacked), *[0] * (len(shape) - 1)))


def locations_by_address(tensors: Mapping[str, Tensor]) -> dict[int, WeightLocation]:
    """Returns the location of every matrix in those placeholders, by its address."""
    parts = ((name, tensor if tensor.dim() == 3 else [tensor]) for name, tensor in tensors.items())
    return {
        matrix.data_ptr(): WeightLocation(name, expert)
        for name, matrices in parts
        for expert, matrix in enumerate(matrices)
    }


def _read_use(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> WeightUse | None:
    """Returns the use of a matrix that a torch call makes, with any transposition of the matrix undone."""
    use = _read_call(name, args, kwargs)
    if not use or use.weight.dim() != 2:
        return None
    if not _is_flipped(use.weight):
        return use
    return WeightUse(_OPPOSITE[use.kind], use.weight.t(), use.x, use.bias) if use.kind in _OPPOSITE else None


def _read_call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> WeightUse | None:
    if name == "linear" and len(args) > 1:
        return WeightUse("linear", args[1], args[0], args[2] if len(args) > 2 else kwargs.get("bias"))
    if name == "addmm" and len(args) == 3 and not kwargs:
        return WeightUse("transposed", args[2], args[1], args[0])
    if name in _PRODUCTS and len(args) == 2:
        return WeightUse("transposed", args[1], args[0])
    if name == "embedding" and len(args) > 1 and kwargs.get("max_norm") is None:
        return WeightUse("lookup", args[1], args[0])
    return None


def _flip(func: Any, args: tuple[Any, ...]) -> Tensor | None:
    """Returns the result of a call that transposes a matrix, or else None.

    It is marked, since it has the same address.
    """
    if func not in _FLIPPING or args[0].dim() != 2 or _is_flipped(args[0]):
        return None
    flipped: Tensor = args[0].t()
    vars(flipped)["flipped"] = True
    return flipped


def _is_flipped(tensor: Tensor) -> bool:
    return "flipped" in vars(tensor)


class WeightTracingMode(TorchFunctionMode):
    """Runs the model in plain float32 torch, with weights rounded to the backend's dtype, and records their uses."""

    def __init__(self, placeholders: Mapping[str, Tensor], weights: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        super().__init__()
        self.use_kinds: defaultdict[str, set[WeightUseKind]] = defaultdict(set)
        self.directly_used: set[str] = set()  # weights whose numbers the model reads in some other way
        self._locations = locations_by_address(placeholders)
        self._weights = weights
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        kwargs = kwargs or {}
        use = _read_use(name, args, kwargs)
        location = self._locate(use.weight) if use else None
        if use and location:
            self.use_kinds[location.name].add(use.kind)
            weight = self._real_weight(use.weight, location).to(self._dtype)
            if use.kind == "lookup":
                return weight[use.x].float()
            return functional.linear(use.x, (weight if use.kind == "linear" else weight.T).float(), use.bias)
        flipped = _flip(func, args)
        if flipped is not None:
            return flipped
        if name in _METADATA_CALLS | _VIEWS and self._locate(args[0]):
            result = func(*args, **kwargs)
            if not isinstance(result, Tensor) or (name in _VIEWS and self._is_whole(result, args[0])):
                return result
        return func(
            *self._with_real_weights(args), **{key: self._with_real_weights(given) for key, given in kwargs.items()}
        )

    def _locate(self, given: object) -> WeightLocation | None:
        return self._locations.get(given.data_ptr()) if isinstance(given, Tensor) else None

    def _is_whole(self, result: Tensor, source: Tensor) -> bool:
        """Returns whether `result` is still a whole placeholder, or one whole matrix of a stack."""
        alike = result.shape in (source.shape, source.shape[-2:]) and _is_flipped(result) == _is_flipped(source)
        return alike and bool(self._locate(result))

    def _real_weight(self, placeholder: Tensor, location: WeightLocation) -> Tensor:
        weight = self._weights[location.name]
        weight = weight[location.expert] if weight.dim() > placeholder.dim() else weight
        return weight.T if _is_flipped(placeholder) else weight

    def _with_real_weights(self, given: Any) -> Any:
        """Returns an argument with every placeholder in it replaced by its weight."""
        if type(given) in (list, tuple):
            return type(given)(map(self._with_real_weights, given))
        location = self._locate(given)
        if not location:
            return given
        self.directly_used.add(location.name)
        return self._real_weight(given, location).float()


class KernelDispatchMode(TorchFunctionMode):
    """Sends products and attention to the kernels. On one thread, the rest gives a token the same bits in any batch."""

    def __init__(
        self,
        locations: dict[int, WeightLocation],
        multiply: Callable[[WeightLocation, WeightUse], Tensor],
        attention: Callable[..., Tensor],
    ) -> None:
        super().__init__()
        self._locations = locations
        self._multiply = multiply
        self._attention = attention

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        kwargs = kwargs or {}
        if func is attend:
            return self._attention(args, kwargs)
        use = _read_use(name, args, kwargs)
        location = self._locations.get(use.weight.data_ptr()) if use else None
        if use and location:
            return self._multiply(location, use)
        flipped = _flip(func, args)
        if flipped is not None:
            return flipped
        if name in _ELEMENTWISE and args and args[0].is_cpu and not kwargs.get("inplace"):
            x = args[0]
            extra = -x.numel() % _VECTOR_MULTIPLE
            padded = functional.pad(x.flatten(), (0, extra)) if extra else x
            return func(padded.contiguous(), *args[1:], **kwargs).flatten()[: x.numel()].view(x.shape)
        return func(*args, **kwargs)
