"""Reads a pickle as plain data. Nothing that it names is imported or called, and it can ask for no memory.

A restricted `pickle.Unpickler` is not enough: ten bytes make it allocate gigabytes, and nested tuples crash it.
"""

import pickletools
import re
from dataclasses import dataclass, field
from typing import Any

# These are all the names that torch and megatron-core put into a checkpoint's pickles.
_EXPECTED = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata|planner) _?[A-Z]\w*"
    r"|torch\.distributed\.checkpoint\.filesystem _Storage(Info|Prefix)"
    r"|megatron\.core\.dist_checkpointing\.[a-z_.]+ _?[A-Z]\w*"
    r"|torch (Size|\w+Storage|b?float\w*|u?int\d+|bool)"
    r"|torch\.serialization _get_layout|torch\._utils _rebuild_tensor_v2"
    r"|collections OrderedDict|pathlib(\._local)? PosixPath|builtins getattr"
)
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "SHORT_BINUNICODE", "BINUNICODE"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


@dataclass(eq=False, repr=False, slots=True)
class Stub:
    """Stands for a class or function, or for what calling it would have made."""

    name: str
    args: Any = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)


def read_pickle(content: bytes, any_class: bool = False) -> Any:
    """Returns lists, tuples, dicts, scalars and `Stub`s, and raises `ValueError` for anything unexpected.

    `any_class` is for a pickle that may name whatever its program had, as Megatron-LM's arguments do.
    """
    machine = _Machine(any_class)
    try:
        for opcode, argument, _ in pickletools.genops(content):
            machine.apply(opcode.name, argument)
        return machine.stack.pop()
    except (LookupError, TypeError, AttributeError):
        raise ValueError("the pickle is malformed") from None


class _Machine:
    def __init__(self, any_class: bool) -> None:
        self.any_class = any_class
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def apply(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                self.memo[len(self.memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case _ if opcode in _LITERALS or opcode in _CONSTANTS:
                stack.append(_CONSTANTS.get(opcode, argument))
            case _ if opcode in _TUPLE_SIZES or opcode == "TUPLE":
                stack.append(tuple(self._take(_TUPLE_SIZES.get(opcode))))
            case "MARK":
                self.marks.append(len(stack))
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if opcode == "EMPTY_DICT" else [])
            case "APPEND" | "APPENDS":
                values = self._take(1 if opcode == "APPEND" else None)
                if not (self.any_class and isinstance(stack[-1], Stub)):
                    stack[-1].extend(values)
            case "SETITEM" | "SETITEMS":
                values = self._take(2 if opcode == "SETITEM" else None)
                target = stack[-1].items if isinstance(stack[-1], Stub) else stack[-1]
                for key, value in zip(values[::2], values[1::2], strict=True):  # Hashing a deep tuple would crash.
                    target[key if isinstance(key, str | Stub) else Stub("key", key)] = value
            case "GLOBAL" | "STACK_GLOBAL":
                name = argument or " ".join(self._take(2))
                if not self.any_class and (len(name) > 200 or not _EXPECTED.fullmatch(name)):
                    raise ValueError(f"the pickle would run {name[:120].replace(' ', '.')}, which no checkpoint needs")
                stack.append(Stub(name.split()[1]))
            case "REDUCE" | "NEWOBJ":
                function, args = self._take(2)
                # Early releases of Python 3.11 pickle an enum's member as getattr(Enum, "NAME").
                if not self.any_class and function.name == "getattr" and not re.fullmatch("[A-Z][A-Z_]{0,80}", args[1]):
                    raise ValueError("the pickle would run builtins.getattr, which no checkpoint needs")
                stack.append(Stub(function.name, args))
            case "BUILD":
                stack[-1].state = stack.pop()
            case "BINPERSID":
                stack.append(Stub("persistent", stack.pop()))
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"the pickle uses the instruction {opcode}, which no checkpoint needs")

    def _take(self, count: int | None) -> list[Any]:
        """Pops the top `count` values, or those above the last mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        values = self.stack[start:]
        del self.stack[start:]
        return values
