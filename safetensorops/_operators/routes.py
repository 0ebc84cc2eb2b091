"""Every native callable through which Python reaches an operator."""

from __future__ import annotations

import types
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from safetensorops._compat import private
from safetensorops._compat.tensors import NATIVE_TYPE
from safetensorops._operators import bindings, collectives, graphs, schemas
from safetensorops._operators.schemas import Schema

MAKERS = (
    "torch._C._jit_get_operation",
    "torch._C._get_operation_overload",
    "torch._C._dispatch_make_pyobj_dispatch_fns",
)
"""They make the callables beneath `torch.ops`, each when it is first asked for: a packet's, an overload's, and
from torch 2.16 the shortcut that takes an overload's place if its kernels are written in Python."""

_VECTORCALL = 1 << 11  # Py_TPFLAGS_HAVE_VECTORCALL
_MODULES = {"_nn": None, "_sparse": None, "_linalg": "linalg", "_fft": "fft", "_special": "special"}


class Style(Enum):
    """How a route takes its arguments."""

    FUNCTION = auto()
    METHOD = auto()
    OPS = auto()
    COLLECTIVE = auto()
    KERNEL = auto()
    """As OPS, after a set of dispatch keys."""


class Route(NamedTuple):
    path: str
    operator: str
    style: Style
    native: Any
    overload: str | None = None
    """None if the arguments choose it."""

    def schemas(self) -> list[Schema]:
        name = self.path.rpartition(".")[2]
        if self.style is Style.COLLECTIVE:
            names = [each.name for schema in schemas.schemas_of(self.operator, "") for each in schema.parameters]
            return [schemas.parse(collectives.schema_of(self.operator, names))]
        if self.style in (Style.FUNCTION, Style.METHOD) and name in bindings.BY_HAND:
            operator, overloads, implied = bindings.BY_HAND[name]
            return [schemas.parse(f"{operator}({parameters}) -> Tensor", **implied) for parameters in overloads]
        return schemas.schemas_of(self.operator, self.overload)


def python_routes() -> Iterator[Route]:
    """Some, such as `from_numpy`, turn out to have no schema."""
    functions, public = private.optional("torch._C._VariableFunctions"), vars(torch)
    for name in dir(functions):
        if type(native := getattr(functions, name)) is types.BuiltinFunctionType and not name.startswith("__"):
            home = "torch" if public.get(name) is native else "torch._C._VariableFunctions"
            yield Route(f"{home}.{name}", _operator(name), Style.FUNCTION, native)
    for module, face in _MODULES.items():
        for name, native in getattr(private.optional(f"torch._C.{module}"), "__dict__", {}).items():
            if type(native) is types.BuiltinFunctionType:
                short = name.removeprefix(f"{face}_")
                is_public = face is not None and getattr(public[face], short, None) is native
                path = f"torch.{face}.{short}" if is_public else f"torch._C.{module}.{name}"
                yield Route(path, _operator(name), Style.FUNCTION, native)
    for name, native in vars(NATIVE_TYPE).items():
        if type(native) is types.MethodDescriptorType or name in ("__getitem__", "__setitem__"):
            yield Route(f"torch.Tensor.{name}", _operator(name), Style.METHOD, native)
    for native in map(private.optional, graphs.ENTRIES):
        if type(native) is types.BuiltinFunctionType:
            yield Route("torch.compile", graphs.INPUT, Style.FUNCTION, native)
    yield from _collective_routes()


def _operator(name: str) -> str:
    return bindings.BY_HAND[name][0] if name in bindings.BY_HAND else f"aten::{bindings.RENAMED.get(name, name)}"


def _collective_routes() -> Iterator[Route]:
    """Dynamo knows the functions of torch.distributed by identity, so the hooks lie beneath them."""
    for kind in ("ProcessGroup", "Backend"):
        members = getattr(private.optional(f"{collectives.C10D}.{kind}"), "__dict__", {})
        for name, (operator, *_) in collectives.METHODS.items():
            if type(native := getattr(members.get(name), "__func__", None)) is types.BuiltinFunctionType:
                yield Route(f"torch.distributed.{kind}.{name}", f"c10d::{operator}", Style.COLLECTIVE, native)


def ops_route(operator: str, overload: str | None, native: Any) -> Route:
    suffix = "" if overload is None else f".{overload or 'default'}"
    return Route(f"torch.ops.{operator.replace('::', '.')}{suffix}", operator, Style.OPS, native, overload)


def is_hookable(function: object) -> bool:
    kind = type(function)
    return kind is types.BuiltinFunctionType or (private.is_native_class(kind) and bool(kind.__flags__ & _VECTORCALL))


class OperatorObjects:
    """Finds the objects of `torch.ops` that were made while no hook saw it."""

    def __init__(self) -> None:
        self._packet = private.optional("torch._ops.OpOverloadPacket", ())
        self._overload = private.optional("torch._ops.OpOverload", ())
        self._holders: list[dict[str, Any]] = []
        self._sizes = -1

    def routes_if_changed(self) -> list[Route]:
        if sum(map(len, self._holders)) == self._sizes:
            return []
        found: list[Route] = []
        watched = [vars(torch.ops)]
        for namespace in list(vars(torch.ops).values()):
            if isinstance(namespace, types.ModuleType):
                watched.append(vars(namespace))
                for packet in list(vars(namespace).values()):
                    if isinstance(packet, self._packet):
                        watched.append(vars(packet))
                        found += self._routes_of(packet)
        self._holders, self._sizes = watched, sum(map(len, watched))
        return [route for route in found if is_hookable(route.native)]

    def _routes_of(self, packet: Any) -> Iterator[Route]:
        operator = packet._qualified_op_name
        yield ops_route(operator, None, packet._op)
        for name, overload in list(vars(packet).items()):
            if isinstance(overload, self._overload):
                for native in filter(None, map(vars(overload).get, ("_cpp_dispatch_handle", "_op"))):
                    yield ops_route(operator, "" if name == "default" else name, native)


def name_of(operator: object) -> str | None:
    """The name of an object of `torch.ops`, or of what `torch.library.custom_op` returns."""
    operator = getattr(operator, "__dict__", {}).get("_opoverload", operator)
    members = getattr(operator, "__dict__", {})
    if "_overloadname" in members:
        return f"{members['_schema'].name}.{members['_overloadname']}"
    name: str | None = members.get("_qualified_op_name")
    return name
