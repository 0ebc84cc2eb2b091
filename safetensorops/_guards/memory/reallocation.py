"""What a call of resize_, set_ or one with out= is about to do, or has done, to a storage."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Size, Tensor, UntypedStorage

from safetensorops import _hooks
from safetensorops._checking.guards import Operator, aten
from safetensorops._checking.rule import Followup, Function, Rule
from safetensorops._compat import prediction, storage_flags, storages
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import storage_of
from safetensorops._findings.interruptions import tolerating
from safetensorops._hooks.triggers import MUTATED, Trigger
from safetensorops._memory import entry_points
from safetensorops._memory.geometry import Geometry, bytes_needed
from safetensorops._operators import corrections
from safetensorops._operators.call import Call, tensors_in
from safetensorops._operators.integers import as_integer, as_integers
from safetensorops._operators.schemas import Role
from safetensorops._operators.selectors import ANY_ARGUMENT, Argument

RESIZES = aten("resize_ resize_as_ addbmm_")
"""addbmm_ is the only in-place arithmetic that takes its shape from its other operands."""
SET = aten("set_")


class Reallocation(NamedTuple):
    storage: UntypedStorage
    nbytes: int


def before_reallocation(
    rule: Rule, when: Callable[..., Trigger], **options: Any
) -> Callable[[Callable[[Reallocation], None]], Callable[[Reallocation], None]]:
    """Declare `check(reallocation)` for each call that names the new size of a storage's memory, on every route.

    `when(*arguments)` makes the trigger, given the arguments that hold the storage.
    """

    def declare(check: Function) -> Function:
        holders: tuple[Argument, ...] = MUTATED, "source"

        @rule.before(*RESIZES, *SET, when=when(*holders), **options)
        def check_growth(call: Call, /) -> None:
            tensor, asked, source = call["self"], geometry_asked(call), call.arguments.get("source", call["self"])
            storage = storage_of(source) if isinstance(source, Tensor) else storages.untyped(source)
            if asked and storage is not None and (needed := asked.end * tensor.element_size()) > storage.nbytes():
                check(Reallocation(storage, needed))

        @rule.before(entry_points.STORAGE_RESIZE, when=when(ANY_ARGUMENT), **options)
        def check_storage(storage: UntypedStorage | None, nbytes: Any, /) -> None:
            if storage is not None and (asked := as_integer(nbytes)) is not None:
                check(Reallocation(storage, asked))

        native_only: dict[str, Any] = options | {"runs_on_fallback": False}

        @rule.before(Operator(entry_points.COMPILED_RESIZE), when=when("variable"), **native_only)
        def check_compiled(variable: Tensor, new_size: Any) -> None:
            check_storage(storage_of(variable), new_size)

        return check

    return declare


def geometry_asked(call: Call) -> Geometry | None:
    """What one of RESIZES or SET will give its tensor. None if that cannot be told, or is the source's own."""
    tensor, arguments = call["self"], call.arguments
    if storage_of(tensor) is None:
        return None
    if "source" in arguments:
        sizes, strides = as_integers(arguments.get("size")), as_integers(arguments.get("stride") or ())
        offset, source = as_integer(arguments.get("storage_offset")), arguments["source"]
        if sizes is None or strides is None or offset is None:
            return None
        offset += int(source.storage_offset()) if isinstance(source, Tensor) else 0
        return Geometry(sizes, strides, offset) if len(strides) == len(sizes) else Geometry.contiguous(sizes, offset)
    sizes = sizes_asked(call)
    return None if sizes is None else Geometry.contiguous(sizes, int(tensor.storage_offset()))


def sizes_asked(call: Call) -> tuple[int, ...] | None:
    if "batch1" in call.arguments:
        left, right = call["batch1"], call["batch2"]
        if any(storage_of(batch) is None or batch.dim() != 3 for batch in (left, right)):
            return None
        return None if call["self"].shape == (sizes := (left.size(1), right.size(2))) else sizes
    template = call.arguments.get("the_template")
    has_shape = isinstance(template, Tensor) and not template.is_nested
    return as_integers(template.shape if has_shape else call.arguments.get("size"))  # type: ignore[union-attr]


def forbid_growth(
    outs: list[Tensor], must_stay: Callable[[UntypedStorage], bool], report: Callable[[UntypedStorage], None]
) -> Followup | None:
    """Have torch raise, rather than reallocate an `out=` whose memory must stay where it is.

    Only the kernel knows the size of its result, so the storage is not resizable for the length of the call.
    """
    frozen = []
    for tensor in outs if storage_flags.can_freeze() else ():
        if (storage := storage_of(tensor)) is not None and storage.resizable() and must_stay(storage):
            _hooks.on_call_exit(partial(storage_flags.set_resizable, storage, True))
            storage_flags.set_resizable(storage, False)
            frozen.append((tensor, storage))

    def explain(error: BaseException) -> None:
        if "not resizable" in str(error):
            report(next((s for tensor, s in frozen if bytes_needed(tensor) > s.nbytes()), frozen[0][1]))

    return Followup(failed=explain) if frozen else None


class Former(NamedTuple):
    """A tensor as it was before a call."""

    tensor: Tensor
    storage: UntypedStorage
    geometry: Geometry
    nbytes: int


def on_the_same_storage(snapshot: list[Any]) -> Iterator[Former]:
    """The tensors of the core's snapshot that have not been pointed at another storage."""
    for tensor, *geometry, nbytes, address in snapshot:
        if (storage := storage_of(tensor)) is not None and address == storages.address(storage):
            yield Former(tensor, storage, Geometry(*geometry), nbytes)


def predicted_shapes(call: Call) -> list[Size] | None:
    """The shapes that the call will give its `outs`; None if they depend on values. This takes about 100 µs."""
    with tolerating(Exception), no_modes_no_grad():  # meta kernels fail in every way there is
        outs = call.schema.having(Role.OUT)
        twins = {
            name: prediction.on_meta(call[name], emptied=name in outs)
            for name in call.slots
            if tensors_in([call[name]])
        }
        prediction.dry_run(call.route.native, *call.replacing(**twins))
        shapes = [twin.shape for twin in tensors_in(twins[name] for name in outs)]
        keeps_shape = call.operator in corrections.FILL_ANY_SHAPE and shapes[0].numel() == call.outs[0].numel()
        return [call.outs[0].shape] if keeps_shape else shapes
    return None
