"""Give torch's own OpInfo samples outputs that are strided, or that lie on an operand, with and without the guards.

The right result is that of the same call on separate, contiguous copies. A guarded call must give it where plain torch
gives any, must refuse an overlap that plain torch refuses, and must leave the gaps of a strided output alone.
"""

import argparse
import itertools
import os
import random
import re
import signal
import sys
import warnings
from collections import defaultdict
from contextlib import nullcontext
from functools import partial

import torch
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from safetensorops import guard
from safetensorops._checking import containment

UNREPEATABLE = re.compile(
    "empty|resize|as_strided|rand|normal|uniform|bernoulli|multinomial|cauchy|exponential|geometric|dropout|rrelu"
    "|jiterator"
)
REFUSE_FOR_SOME_SHAPES = re.compile(
    "take_along_dim|unbind_copy|split_with_sizes_copy|_chunk_cat|histogram|inner|linear|lu_solve|solve_triangular|diff"
)
"""For other shapes they let the same overlap through, so the guards repair it for all."""
FILLER = 3


def is_plain(value):
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def separate(values):
    return tree_map(lambda each: each.clone(memory_format=torch.contiguous_format) if is_plain(each) else each, values)


def with_gaps(like):
    return like.new_full((*like.shape, 2), FILLER)[..., 0].copy_(like)


def with_padded_rows(like):
    return like.new_full((*like.shape[:-1], like.size(-1) + 1), FILLER)[..., :-1].copy_(like) if like.dim() else like


def permuted(like, order):
    return like.permute(order).contiguous().permute([order.index(dim) for dim in range(like.dim())])


def transposed(like):
    return permuted(like, [*range(like.dim() - 2), like.dim() - 1, like.dim() - 2]) if like.dim() > 1 else like


def channels_last(like):
    return permuted(like, [0, *range(2, like.dim()), 1]) if like.dim() > 2 else like


def reversed_order(like):
    return permuted(like, [*reversed(range(like.dim()))])


def with_swapped_batches(like):
    return permuted(like, [1, 0, *range(2, like.dim())]) if like.dim() > 2 else like


def has_clean_gaps(tensor):
    memory = tensor.new_empty(0).set_(tensor.untyped_storage()).clone()
    memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).fill_(FILLER)
    return bool((memory == memory.new_tensor(FILLER)).all())


def as_one(layout, written, read):
    return (layout(read),) * 2 if written.shape == read.shape else None


def shifted(step, written, read):
    """Two views of one buffer, one element apart. Torch's own checks see them only if `step` is 1."""
    memory = read.new_ones(step * (max(written.numel() + 1, read.numel())))[::step]
    return memory[1:][: written.numel()].view(written.shape), memory[: read.numel()].view(read.shape).copy_(read)


LAYOUTS = (with_gaps, with_padded_rows, transposed, channels_last, reversed_order, with_swapped_batches)
SHARINGS = {
    "is": partial(as_one, separate),
    "is, transposed,": partial(as_one, transposed),
    "is, with gaps,": partial(as_one, with_gaps),
    "overlaps": partial(shifted, 1),
    "overlaps, with gaps,": partial(shifted, 2),
}


def arrangements(leaves, written, updated):
    """Each is a name and a copy of the arguments, of which those at the positions `written` are the outputs."""
    for layout in LAYOUTS:
        own = [layout(leaf) if index in written else leaf for index, leaf in enumerate(separate(leaves))]
        if not all(own[index].is_contiguous() for index in written):
            yield layout.__name__.replace("_", " "), own
    read = [index for index, leaf in enumerate(leaves) if is_plain(leaf) and index not in written and leaf.numel() > 1]
    if any(leaves[index].dim() > 3 for index in read):
        for name, chosen in (("inputs", read), ("all", read + written)):
            own = [channels_last(leaf) if index in chosen else leaf for index, leaf in enumerate(separate(leaves))]
            yield f"{name} channels last", own
    sources = [index for index in read[:4] if index not in updated]
    for (name, share), target, source in itertools.product(SHARINGS.items(), written, sources):
        own = separate(leaves)
        if own[target].dtype == own[source].dtype and (pair := share(own[target], own[source])):
            own[target], own[source] = pair
            yield f"{written.index(target)} {name} operand {source}", own


def calls_of(op, sample):
    """Each is a name, a function, its arguments, and the positions of the outputs among their leaves."""
    args = sample.input, *sample.args
    result = op(*separate(args), **separate(sample.kwargs))
    results = tree_flatten(tuple(result) if isinstance(result, tuple) else result)[0]
    if not all(map(is_plain, results)) or max((each.numel() for each in results), default=0) == 0:
        return []
    outs = [torch.full_like(each, FILLER) for each in results]
    count = len(tree_flatten((args, sample.kwargs))[0])
    out = outs[0] if is_plain(result) else tuple(outs)
    calls = [("out", op.op, (args, {**sample.kwargs, "out": out}), list(range(count, count + len(outs))))]
    in_place = [("in place", op.inplace_variant, (args, sample.kwargs), [0])]
    return calls * op.supports_out + in_place * (op.inplace_variant is not None and is_plain(sample.input))


def run(function, leaves, structure, written):
    args, kwargs = tree_unflatten(leaves, structure)
    function(*args, **kwargs)
    return [leaves[index] for index in written]


def updated_by(function, leaves, structure):
    """The positions of all that the call changes, such as running statistics: they are no mere operands."""
    own = separate(leaves)
    attempt(run, function, own, structure, [])
    return [index for index, leaf in enumerate(leaves) if is_plain(leaf) and not is_close(own[index], leaf)]


def reference(function, leaves, structure, written):
    """If the kernel never writes to `out=`, that must hold the result of the call without it."""
    outputs = run(function, separate(leaves), structure, written)
    args, kwargs = tree_unflatten(separate(leaves), structure)
    if kwargs.pop("out", None) is None or not all(bool((each == FILLER).all()) for each in outputs):
        return outputs
    return tree_flatten(function(*args, **kwargs))[0]


def is_close(got, want):
    return got.shape == want.shape and torch.allclose(got, want, rtol=1e-3, atol=1e-4, equal_nan=True)


def judge(call, want, *, is_alone):
    try:
        got = call()
    except Exception as error:
        return "refuses" if "single memory location" in str(error) else "raises"
    return "right" if all(map(is_close, got, want)) and (not is_alone or all(map(has_clean_gaps, got))) else "wrong"


def outcomes(op, dtype, scope, options):
    torch.manual_seed(options.seed)
    samples = list(op.sample_inputs("cpu", dtype, set_seed=False))
    random.Random(options.seed).shuffle(samples)
    if samples:  # some kernels mind only the strides of batch dimensions
        samples.insert(0, max(samples, key=lambda sample: sum(size > 1 for size in getattr(sample.input, "shape", ()))))
    calls = (each for sample in samples if (each := attempt(calls_of, op, sample)))
    for kind, function, arguments, written in itertools.chain(*itertools.islice(calls, options.samples)):
        leaves, structure = tree_flatten(arguments)
        for name, own in arrangements(leaves, written, updated_by(function, leaves, structure)):
            if (want := attempt(reference, function, own, structure, written)) is None:
                continue
            with scope as findings:
                outcome = judge(partial(run, function, own, structure, written), want, is_alone="operand" not in name)
            yield f"{kind} {name}", "bug" if containment.bugs else outcome, "reported" if findings else "silent"


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except Exception:
        return None


def in_child(rows):
    """The rows, as far as a child gets with them, and whether it lived."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            signal.alarm(300)
            for row in rows:
                os.write(writer, "\t".join(row).encode() + b"\n")
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        return [line.rstrip("\n").split("\t") for line in pipe], os.waitpid(child, 0)[1] == 0


def verdicts(op, dtype, options):
    """Per call: its kind, its outcome on plain torch and with the guards, and whether they reported it."""
    plain, _ = in_child(outcomes(op, dtype, nullcontext(), options))
    guarded, has_lived = in_child(outcomes(op, dtype, guard(strict=options.strict), options))
    before = itertools.chain((outcome for _, outcome, _ in plain), itertools.repeat("dies"))
    if REFUSE_FOR_SOME_SHAPES.search(op.name):
        before = ("raises" if outcome == "refuses" else outcome for outcome in before)
    rows = [(kind, was, outcome, told) for (kind, outcome, told), was in zip(guarded, before, strict=False)]
    return rows if has_lived else [*rows, ("any", next(before), "dies", "silent")]


def is_fault(plain, guarded):
    return guarded not in {"right": ["right"], "refuses": ["refuses"]}.get(plain, ["right", "raises", "refuses"])


def main():
    from torch.testing._internal.common_methods_invocations import op_db

    parser = argparse.ArgumentParser(prog="python -m tests.aliasing", description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="only the operators whose names match")
    parser.add_argument("--samples", type=int, default=3, help="so many for each operator and dtype")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--strict", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="list all calls, not only the faults")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with guard(strict=options.strict):
        pass  # so that each child need not make the plan of hooks anew

    table, rows = defaultdict(dict), []
    for op, dtype in itertools.product(op_db, (torch.float32, torch.int64)):
        name = f"{op.name}.{op.variant_test_name}".rstrip(".")
        writes = (op.supports_out or op.inplace_variant) and op.supports_dtype(dtype, "cpu")
        if writes and re.search(options.k, name) and not UNREPEATABLE.search(name):
            for row in verdicts(op, dtype, options):
                rows.append(row)
                table[row][name] = None
    for (kind, plain, guarded, told), names in sorted(table.items()):
        if is_fault(plain, guarded) or options.verbose:
            print(f"{'!' * is_fault(plain, guarded):1} {kind}: plain {plain}, guarded {guarded}, {told}:", *names)
    wrong, faults = sum(row[1] == "wrong" for row in rows), sum(is_fault(*row[1:3]) for row in rows)
    print(f"of {len(rows)} calls, {wrong} go wrong on plain torch and {faults} with the guards")
    return int(faults > 0 or not rows)


if __name__ == "__main__":
    sys.exit(main())
