"""All of torch's native callables that may be given a tensor or a storage, and that no operator's schema describes."""

import re
import types

import torch

from safetensorops._runtime import operators

_KINDS = (types.BuiltinFunctionType, types.MethodDescriptorType, types.ClassMethodDescriptorType)
_SLOTS = ("__getitem__", "__setitem__", "__delitem__")


def _members(owner, path, seen):
    for name, member in vars(owner).items():
        member = getattr(member, "__func__", member)
        if isinstance(member, (types.ModuleType, type)):
            home = member.__name__ if isinstance(member, types.ModuleType) else member.__module__
            if home.startswith("torch") and id(member) not in seen:
                seen.add(id(member))
                yield from _members(member, f"{path}{name}.", seen)
        elif isinstance(member, _KINDS) or (name in _SLOTS and isinstance(member, types.WrapperDescriptorType)):
            yield path + name, member


def _may_take_memory(path, native):
    """Pybind11 states its signatures. Of a function that is bound by hand nothing is known."""
    signatures = re.findall(r"^(?:\d+\. )?\w+\((.*)\) -> ", native.__doc__ or "", re.M)
    if type(getattr(native, "__self__", None)).__name__.startswith(("PyCapsule", "pybind11")):
        return any(re.search(r"torch\.Tensor|at::Tensor|Storage\b", each) for each in signatures)
    return not path.startswith("_VariableFunctionsClass.")  # the same C functions as torch's, under other objects


def without_a_schema():
    """By their paths from torch._C."""
    described = {id(route.native) for route in operators.python_routes() if route.schemas()}
    found = dict(_members(torch._C, "", set()))
    found |= {
        route.path.removeprefix("torch."): route.native
        for route in operators.python_routes()
        if route.path.count(".") == 1
    }
    return {
        path: native for path, native in found.items() if id(native) not in described and _may_take_memory(path, native)
    }
