"""Reads a pickle as plain data, without importing or calling anything that it names.

An allow-list in `pickle.Unpickler.find_class` would not be enough. torch's rebuild functions call a class that the
pickle chooses, connect to a socket that it names, or call `torch.load`. So here a call is only recorded.
"""

import base64
import itertools
import pickletools
from collections.abc import Container
from dataclasses import dataclass
from types import UnionType
from typing import Any

from shoal.api.errors import quote_for_error
from shoal.configs.errors import RefusedError

_MAX_OPCODES = 1 << 20  # enough for about 25,000 tensors
_LITERAL_OPCODES = {
    *("BININT", "BININT1", "BININT2", "LONG1"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINBYTES", "SHORT_BINBYTES"),
}
_CONSTANT_OPCODES = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(frozen=True)
class PickledName:
    """A function, class or constant that a pickle names."""

    name: str  # with its module, as in "torch.bfloat16"


@dataclass(eq=False)
class PickledCall:
    """A call that a pickle asks for, with the attributes that it then gives the result."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None


def read_pickle(encoded: str, allowed_names: Container[str]) -> Any:
    """Returns the content of a pickle in base64. Raises RefusedError if it is malformed, or has another name."""
    reader = _PickleReader(allowed_names)
    try:
        opcodes = pickletools.genops(base64.b64decode(encoded, validate=True))
        for opcode, argument, _ in itertools.islice(opcodes, _MAX_OPCODES):
            if opcode.name == "STOP":
                return reader.stack.pop()
            reader.apply(opcode.name, argument)
    except (ValueError, LookupError, TypeError, OverflowError):
        raise RefusedError("the tensors' handles are not a whole pickle in base64") from None
    raise RefusedError("the pickle is too long; send fewer tensors in each call")


class _PickleReader:
    """Pickle's stack machine, for the opcodes that protocols 3 to 5 use for tensors' handles."""

    def __init__(self, allowed_names: Container[str]) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []  # positions in the stack
        self._memo: dict[int, Any] = {}
        self._allowed_names = allowed_names

    def apply(self, opcode: str, argument: Any) -> None:
        """Carries out one opcode. Raises TypeError or LookupError if the stack does not suit it."""
        stack = self.stack
        match opcode:
            case "PROTO" | "FRAME":
                pass
            case _ if opcode in _LITERAL_OPCODES:
                stack.append(argument)
            case _ if opcode in _CONSTANT_OPCODES:
                stack.append(_CONSTANT_OPCODES[opcode])
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "MARK":
                self._marks.append(len(stack))
            case "EMPTY_LIST":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "TUPLE":
                stack.append(tuple(self._pop_marked()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(int(opcode[-1]))))
            case "APPEND" | "APPENDS":
                items = self._pop(1) if opcode == "APPEND" else self._pop_marked()
                _require(stack[-1], list).extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if opcode == "SETITEM" else self._pop_marked()
                # To hash a deeply nested key would crash Python.
                keys = [_require(key, str | PickledName) for key in items[::2]]
                _require(stack[-1], dict).update(zip(keys, items[1::2], strict=True))
            case "GLOBAL" | "STACK_GLOBAL":
                parts = argument.split(" ") if opcode == "GLOBAL" else self._pop(2)
                stack.append(self._allowed(".".join(parts)))
            case "REDUCE" | "NEWOBJ":
                function, arguments = self._pop(2)
                stack.append(PickledCall(_require(function, PickledName).name, _require(arguments, tuple)))
            case "BUILD":
                state = stack.pop()
                _require(stack[-1], PickledCall).state = state
            case _:
                raise RefusedError(f"the pickle may hold only torch's tensor handles, and has the opcode {opcode}")

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_marked(self) -> list[Any]:
        return self._pop(len(self.stack) - self._marks.pop())

    def _allowed(self, name: str) -> PickledName:
        if name not in self._allowed_names:
            raise RefusedError(f"the pickle may hold only torch's tensor handles, and names {quote_for_error(name)}")
        return PickledName(name)


def _require(value: Any, kind: type | UnionType) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"a {kind} is needed")
    return value
