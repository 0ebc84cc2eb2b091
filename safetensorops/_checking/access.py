"""`on_access`: the one way in which a rule hears that a call touches memory, by whichever entry point."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor
from typing_extensions import Unpack

from safetensorops._checking.guards import EVERY_OPERATOR, GuardOptions, Operator, aten
from safetensorops._checking.rule import Followup, GuardSet
from safetensorops._compat import storages
from safetensorops._compat.tensors import storage_of
from safetensorops._hooks.triggers import MUTATED, READ, WRITTEN, Trigger
from safetensorops._memory import entry_points, resizing
from safetensorops._memory.access import Access, Kind
from safetensorops._operators.call import Call
from safetensorops._operators.integers import as_integer
from safetensorops._operators.selectors import ANY_ARGUMENT

AccessCheck = TypeVar("AccessCheck", bound=Callable[[list[Access]], Followup | None])


class AccessOptions(GuardOptions, total=False):
    lingers_while: Callable[[], bool]


def on_access(
    owner: GuardSet,
    kinds: Kind,
    when: Callable[..., Trigger],
    /,
    *,
    operators: bool = True,
    **options: Unpack[AccessOptions],
) -> Callable[[AccessCheck], AccessCheck]:
    """Declare `check(accesses)`, which is given all of one call's accesses of these kinds, before they are made.

    `when(*arguments)` makes the trigger for the arguments that hold the memory, as `partial(watched, addresses)` does.
    The check must still pick out the accesses that concern it, and may return a Followup.
    With `operators=False` it hears only of the callables in `entry_points.TABLE`, which have no schema.
    Without the native core, `runs_on_fallback` holds only for the calls that name a new size.
    """

    def declare(check: AccessCheck) -> AccessCheck:
        native_only: AccessOptions = {**options, "runs_on_fallback": False}
        for path, entry in entry_points.TABLE.items():
            if entry.kinds & kinds:
                own = options if path == entry_points.STORAGE_RESIZE else native_only
                owner.before(path, **_with(own, when(ANY_ARGUMENT)))(_for_entry(check, entry, kinds))
        if operators and kinds & (Kind.READ | Kind.WRITE):
            roles = (READ, WRITTEN) if Kind.READ in kinds else (WRITTEN,)
            owner.before(EVERY_OPERATOR, **_with(native_only, when(*roles)))(_for_operators(check, kinds))
        if operators and Kind.MOVE in kinds:
            growing, compiled = aten(f"{resizing.RESIZES} {resizing.SET}"), Operator(entry_points.COMPILED_RESIZE)
            owner.before(*growing, **_with(options, when(MUTATED, "source")))(_for_growth(check))
            owner.before(compiled, **_with(native_only, when("variable")))(_for_compiled_resize(check))
        return check

    return declare


def _with(options: AccessOptions, trigger: Trigger) -> AccessOptions:
    return {**options, "when": trigger}


def _for_entry(check: AccessCheck, entry: entry_points.EntryPoint, kinds: Kind) -> Callable[..., Followup | None]:
    def check_entry(*args: Any, **kwargs: Any) -> Followup | None:
        accesses = list(entry.accesses(args, kwargs, kinds))
        return check(accesses) if accesses else None

    return check_entry


def _for_operators(check: AccessCheck, kinds: Kind) -> Callable[..., Followup | None]:
    def check_operands(call: Call, /) -> Followup | None:
        touched = [(Kind.READ, tensor) for tensor in call.reads] if Kind.READ in kinds else []
        touched += [(Kind.WRITE, tensor) for tensor in call.writes] if Kind.WRITE in kinds else []
        accesses = [
            Access(kind, storage, tensor, call)
            for kind, tensor in touched
            if (storage := storage_of(tensor)) is not None
        ]
        return check(accesses) if accesses else None

    return check_operands


def _for_growth(check: AccessCheck) -> Callable[..., Followup | None]:
    def check_growth(call: Call, /) -> Followup | None:
        tensor, asked, source = call["self"], resizing.geometry_asked(call), call.arguments.get("source", call["self"])
        storage = storage_of(source) if isinstance(source, Tensor) else storages.untyped(source)
        if asked and storage is not None and (needed := asked.end * tensor.element_size()) > storage.nbytes():
            return check([Access(Kind.MOVE, storage, None, call, needed)])
        return None

    return check_growth


def _for_compiled_resize(check: AccessCheck) -> Callable[..., Followup | None]:
    def check_compiled_resize(call: Call, /, variable: Tensor, new_size: Any) -> Followup | None:
        storage, nbytes = storage_of(variable), as_integer(new_size)
        return None if storage is None or nbytes is None else check([Access(Kind.MOVE, storage, None, call, nbytes)])

    return check_compiled_resize
