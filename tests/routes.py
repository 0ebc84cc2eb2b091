"""Catching the call that a precondition objects to, and spelling it for each route that its operator has."""

import inspect
from contextlib import suppress
from functools import partial, reduce
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from safetensorops._checking import preconditions
from safetensorops._checking.rule import Fault, Repair
from safetensorops._compat.tensors import is_real
from safetensorops._operators.call import Call
from safetensorops._operators.routes import Style
from safetensorops._operators.schemas import Role
from safetensorops._runtime import operators

NUMPY_NAMES = {"self": "x", "input": "x", "dim": "axis", "keepdim": "keepdims", "other": "x2"}


class StoppedError(Exception):
    pass


class Stop(TorchFunctionMode):
    """Ends a call once the hooks have seen it and torch has parsed it, before any kernel can come to harm."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        raise StoppedError


class Objection(NamedTuple):
    rule: str
    call: Call
    answer: object
    quantized_engine: str
    is_grad_enabled: bool

    @property
    def is_repair(self):
        return isinstance(self.answer, Repair)

    @property
    def awaits_backward(self):
        return isinstance(self.answer, Fault) and self.answer.in_backward and "backward" not in self.call.operator

    def arguments(self):
        """Cut off from any graph, so that each replay has a backward of its own."""

        def as_leaf(value):
            return value.detach().requires_grad_() if isinstance(value, Tensor) and value.requires_grad else value

        given = {each.name: self.call.arguments[each.name] for each in self.call.schema.parameters}
        return tree_map(as_leaf, given)


def objection_to(program, rule):
    """The first that a precondition of this rule makes to the program, unless its tensors belong to a transform."""
    found, act = [], preconditions._act

    def note(objector, reporter, remedy, call, answer):
        if objector.name == rule and isinstance(answer, (str, Fault, Repair)):
            found.append(Objection(rule, call, answer, torch.backends.quantized.engine, torch.is_grad_enabled()))
        return act(objector, reporter, remedy, call, answer)

    with mock.patch.object(preconditions, "_act", note), suppress(RuntimeError):
        program()
    return found[0] if found and all(map(is_real, found[0].call.tensors())) else None


def split(schema, arguments):
    keywords = {each.name: arguments[each.name] for each in schema.parameters if each.is_keyword_only}
    return [value for name, value in arguments.items() if name not in keywords], keywords


def by_position(function, schema, arguments):
    args, kwargs = split(schema, arguments)
    return function(*args, **kwargs)


def by_name(function, names, schema, arguments):
    is_kept = isinstance(arguments.get("self"), (list, tuple))  # only a single tensor goes by other names
    return function(**{name if is_kept else names.get(name, name): value for name, value in arguments.items()})


def as_method(function, schema, arguments):
    return by_position(function, schema, {"self": arguments["self"]} | arguments)


def with_numpy_integers(spell, arguments):
    return spell(tree_map(lambda value: np.int64(value) if type(value) is int else value, arguments))


def packet_of(schema):
    return reduce(getattr, schema.operator.split("::"), torch.ops)


def overload_of(schema):
    return getattr(packet_of(schema), schema.overload or "default")


_OVERLOADS_OWN_KEYWORDS = [
    name
    for name, parameter in inspect.signature(torch._ops.OpOverload.__call__).parameters.items()
    if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
]


def eager_routes(schema):
    """By name, functions that make the call from a dictionary of arguments."""
    found = {
        "packet": partial(by_position, packet_of(schema), schema),
        "overload": partial(by_position, overload_of(schema), schema),
        "overload with keywords": partial(by_name, overload_of(schema), {}, schema),
    }
    has_self = any(each.name == "self" for each in schema.parameters)
    if has_self and "self" in _OVERLOADS_OWN_KEYWORDS:
        del found["overload with keywords"]
    for route in operators.python_routes():
        if route.operator != schema.operator or schema.having(Role.OUT):
            continue
        if route.style is Style.FUNCTION:
            found[route.path] = partial(by_position, route.native, schema)
            found[f"{route.path} with keywords"] = partial(by_name, route.native, {"self": "input"}, schema)
            numpy_style = partial(by_name, route.native, NUMPY_NAMES, schema)
            found[f"{route.path} as in NumPy"] = partial(with_numpy_integers, numpy_style)
        elif route.style is Style.METHOD and has_self and not route.path.endswith("__"):
            found[route.path] = partial(as_method, route.native, schema)
    return found


class Model(torch.nn.Module):
    """Makes one call, with its tensors as inputs and all else as constants."""

    def __init__(self, schema, arguments):
        super().__init__()
        self.operator, self.arguments = overload_of(schema), arguments
        self.keywords = list(split(schema, arguments)[1])

    def forward(self, tensors):
        arguments = {**self.arguments, **tensors}
        args = [value for name, value in arguments.items() if name not in self.keywords]
        return self.operator(*args, **{name: arguments[name] for name in self.keywords})


def in_graph(make, schema, arguments):
    tensors = {name: value for name, value in arguments.items() if tensors_of(value)}
    model = Model(schema, arguments | dict.fromkeys(tensors))
    return make(model, tensors)(tensors)


def tensors_of(value):
    return [each for each in (value if isinstance(value, (tuple, list)) else [value]) if isinstance(each, Tensor)]


def graph_routes(schema):
    def compiled(model, _):
        torch.compiler.reset()
        return torch.compile(model, backend="aot_eager")

    def exported(model, tensors):
        return torch.export.export(model, (tensors,)).module()

    return {make.__name__: partial(in_graph, make, schema) for make in (compiled, exported)}


def scripted(schema, arguments):
    def annotation(value, has_tensors=False):
        if isinstance(value, (tuple, list)):
            return f"List[{annotation(value[0]) if value else 'Tensor' if has_tensors else 'int'}]"
        return "Tensor" if isinstance(value, Tensor) else type(value).__name__

    types = {each.name: each.type for each in schema.parameters}
    given = {name: value for name, value in arguments.items() if value is not None}
    given |= {name: float(value) for name, value in given.items() if types[name] == "float"}
    spelled = {name: annotation(value, "Tensor" in types[name]) for name, value in given.items()}
    spelled |= {name: types[name] for name in given if types[name] == "List[Optional[Tensor]]"}
    declared = [f"{name}_: {kind}" for name, kind in spelled.items()]
    args, kwargs = split(schema, {name: f"{name}_" if name in given else "None" for name in arguments})
    source = (
        f"def call({', '.join(declared)}):\n"
        f"    return torch.ops.{schema.operator.replace('::', '.')}"
        f"({', '.join([*args, *(f'{name}={value}' for name, value in kwargs.items())])})\n"
    )
    return torch.jit.CompilationUnit(source).call(*given.values())
