"""The torch function modes that a hosted model's own code runs under.

In place of each matrix the model has a *stand-in*: float32 and of its shape, but with one NaN for memory. A mode knows
it by its address, and does the product that it was passed to. So any kind of module may make the call.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shoal.models.transformers.attention import attend

WeightUseKind = Literal["linear", "transposed", "lookup"]  # of using a matrix

_OPPOSITE: dict[WeightUseKind, WeightUseKind] = {"linear": "transposed", "transposed": "linear"}
_FLIPPING = (vars(torch._C.TensorBase)["T"].__get__, Tensor.t)
_PRODUCTS = {"matmul", "__matmul__", "mm"}
_KEEPING = {"float", "to", "type", "__getitem__"}  # which may give a stand-in again
_DESCRIBING = {"__get__", "size", "dim", "numel", "__len__", "is_floating_point"}
# Their last few numbers go through scalar code, which rounds in another way.
_CURVES = {"sigmoid", "silu", "gelu", "softplus", "mish", "log_sigmoid", "tanh", "exp", "expm1", "log", "cos", "sin"}
_WHOLE_VECTORS = 64


class WeightLocation(NamedTuple):
    name: str
    expert: int  # within a stack, or else 0


class WeightUse(NamedTuple):
    kind: WeightUseKind
    weight: Tensor
    x: Tensor
    bias: Tensor | None = None


def new_placeholder(shape: torch.Size, device: torch.device) -> Tensor:
    stacked = len(shape) == 3
    numbers = torch.full((shape[0] if stacked else 1,), torch.nan, device=device)
    return numbers.as_strided(shape, (int(stacked), *[0] * (len(shape) - 1)))


def locations_by_address(tensors: Mapping[str, Tensor]) -> dict[int, WeightLocation]:
    """By address."""
    parts = ((name, tensor if tensor.dim() == 3 else [tensor]) for name, tensor in tensors.items())
    return {matrix.data_ptr(): WeightLocation(name, nth) for name, own in parts for nth, matrix in enumerate(own)}


def _read_use(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> WeightUse | None:
    if not (use := _read_call(name, args, kwargs)) or use.weight.dim() != 2:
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
    """A matrix's transpose has its address, so it is marked."""
    if func not in _FLIPPING or args[0].dim() != 2 or _is_flipped(args[0]):
        return None
    flipped: Tensor = args[0].t()
    vars(flipped)["flipped"] = True
    return flipped


def _is_flipped(tensor: Tensor) -> bool:
    return "flipped" in vars(tensor)


class WeightTracingMode(TorchFunctionMode):
    """Runs the model in plain torch, in float32 from weights that are rounded as ours will be, and notes their uses."""

    def __init__(self, stand_ins: Mapping[str, Tensor], weights: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        super().__init__()
        self.use_kinds: defaultdict[str, set[WeightUseKind]] = defaultdict(set)
        self.directly_used: set[str] = set()  # the model needs their numbers
        self._places, self._weights, self._dtype = locations_by_address(stand_ins), weights, dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if (use := _read_use(name, args, kwargs)) and (place := self._place(use.weight)):
            self.use_kinds[place.name].add(use.kind)
            weight = self._real(use.weight, place).to(self._dtype)
            if use.kind == "lookup":
                return weight[use.x].float()
            return functional.linear(use.x, (weight if use.kind == "linear" else weight.T).float(), use.bias)
        if (flipped := _flip(func, args)) is not None:
            return flipped
        if name in _DESCRIBING | _KEEPING and self._place(args[0]):
            result = func(*args, **kwargs)
            if not isinstance(result, Tensor) or (name in _KEEPING and self._is_whole(result, args[0])):
                return result
        return func(*self._with_numbers(args), **{key: self._with_numbers(given) for key, given in kwargs.items()})

    def _place(self, given: object) -> WeightLocation | None:
        return self._places.get(given.data_ptr()) if isinstance(given, Tensor) else None

    def _is_whole(self, result: Tensor, source: Tensor) -> bool:
        alike = result.shape in (source.shape, source.shape[-2:]) and _is_flipped(result) == _is_flipped(source)
        return alike and bool(self._place(result))

    def _real(self, stand: Tensor, place: WeightLocation) -> Tensor:
        weight = self._weights[place.name]
        weight = weight[place.expert] if weight.dim() > stand.dim() else weight
        return weight.T if _is_flipped(stand) else weight

    def _with_numbers(self, given: Any) -> Any:
        if type(given) in (list, tuple):
            return type(given)(map(self._with_numbers, given))
        if not (place := self._place(given)):
            return given
        self.directly_used.add(place.name)
        return self._real(given, place).float()


class KernelDispatchMode(TorchFunctionMode):
    """Products and attention go to the kernels. With one thread, the rest treats each row alike in any batch."""

    def __init__(
        self,
        places: dict[int, WeightLocation],
        multiply: Callable[[WeightLocation, WeightUse], Tensor],
        attention: Callable[..., Tensor],
    ) -> None:
        super().__init__()
        self._places, self._multiply, self._attention = places, multiply, attention

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if func is attend:
            return self._attention(args, kwargs)
        if (use := _read_use(name, args, kwargs)) and (place := self._places.get(use.weight.data_ptr())):
            return self._multiply(place, use)
        if (flipped := _flip(func, args)) is not None:
            return flipped
        if name in _CURVES and args and (x := args[0]).is_cpu and not kwargs.get("inplace"):
            padded = functional.pad(x.flatten(), (0, extra)) if (extra := -x.numel() % _WHOLE_VECTORS) else x
            return func(padded.contiguous(), *args[1:], **kwargs).flatten()[: x.numel()].view(x.shape)
        return func(*args, **kwargs)
