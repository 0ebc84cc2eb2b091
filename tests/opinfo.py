"""Run torch's own OpInfo and ModuleInfo samples plain and in both tiers, and compare all that a caller can see.

A sample that works must give the same bits, strides, gradients, random state and warnings, and no finding.
One that raises must raise an error that the same `except` catches.
"""

import argparse
import random
import re
import sys
import warnings
from collections import Counter
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten

from safetensorops import guard
from safetensorops._checking import containment
from safetensorops._checking.guards import EVERY_OPERATOR
from safetensorops._checking.rule import Rule
from safetensorops._runtime import registry
from tests.workloads import fingerprint

BINDING = Rule("tests/binding", summary="", explanation="", remedy="")
TIERS = {"default": guard, "strict": partial(guard, strict=True)}
# Plain torch leaves `out` as it was in these samples, so the guards are right to differ.
WRONG_ON_PLAIN_TORCH = re.compile(r"fft\.ihfft[2n] .* out=\): a finding: \[strided-output\]")


class Observation(NamedTuple):
    bits: str = ""
    warnings: frozenset = frozenset()
    error: type | None = None
    remark: str = ""
    """The error's text, or else the first finding's."""


def tensors_in(value):
    return [leaf for leaf in tree_flatten(value)[0] if isinstance(leaf, torch.Tensor)]


def with_gradients(outputs, inputs):
    ends = [t for t in tensors_in(outputs) if t.requires_grad and t.layout == torch.strided]
    starts = [t for t in tensors_in(inputs) if t.requires_grad]
    seeds = [torch.ones_like(end) for end in ends]
    return outputs, inputs, ends and starts and torch.autograd.grad(ends, starts, seeds, allow_unused=True)


def call(function, sample):
    operands = sample.input, sample.args, sample.kwargs
    return with_gradients(function(sample.input, *sample.args, **sample.kwargs), operands)


def call_with_out(function, sample):
    """Into tensors of the right shape, and into empty ones."""
    apply = partial(function, sample.input, *sample.args, **sample.kwargs)
    result = apply()
    makers = (torch.zeros_like, lambda t: t.new_empty(0))
    return [apply(out=make(result) if torch.is_tensor(result) else tuple(map(make, result))) for make in makers]


def call_layer(layer_type, sample):
    layer = layer_type(*sample.constructor_input.args, **sample.constructor_input.kwargs).to("cpu", torch.float32)
    forward = sample.forward_input
    return with_gradients(forward and layer(*forward.args, **forward.kwargs), list(layer.parameters()))


def groups_of_operator(op):
    """Each group is a name, a function that makes samples, and one that runs a sample."""
    for dtype in (torch.float32, torch.int64):
        if dtype in op.supported_dtypes("cpu"):
            samples = partial(op.sample_inputs, "cpu", dtype)
            has_backward = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
            with_grad = partial(samples, requires_grad=has_backward and dtype.is_floating_point)
            yield f"{dtype}", with_grad, partial(call, op.op)
            if op.inplace_variant:
                yield f"{dtype} in place", samples, partial(call, op.inplace_variant)
            if op.supports_out:
                yield f"{dtype} out=", samples, partial(call_with_out, op.op)
    if op.error_inputs_func:
        yield "errors", lambda: (error.sample_input for error in op.error_inputs("cpu")), partial(call, op.op)


def groups_of_layer(info):
    options = {"device": "cpu", "dtype": torch.float32, "requires_grad": False, "training": True}
    run = partial(call_layer, info.module_cls)
    yield "layer", partial(info.module_inputs_func, info, **options), run
    if make_errors := getattr(info, "module_error_inputs_func", None):
        yield "layer errors", lambda: (error.module_error_input for error in make_errors(info, **options)), run


def observe(run, sample, scope):
    torch.manual_seed(1)
    with warnings.catch_warnings(record=True) as heard, scope() as found:
        warnings.simplefilter("always")
        try:
            result = run(sample)
        except Exception as error:
            return Observation(error=type(error), remark=str(error))
    places = [(t.stride(), t.storage_offset()) for t in tensors_in(result) if t.layout == torch.strided]
    bits = fingerprint([result, places, torch.get_rng_state()])
    return Observation(bits, frozenset(str(w.message) for w in heard), remark=str(found[0]) if found else "")


def observe_group(make_samples, run, limit, scope):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    try:
        samples = list(make_samples())
    except Exception as error:  # some need a package or a build option that is absent
        return [Observation(error=type(error))]
    with scope():  # so that the hooks are switched once for the group
        return [observe(run, sample, scope) for sample in samples[:: max(1, len(samples) // limit)]]


def difference(plain, guarded):
    if plain.error is not None:
        is_caught = guarded.error is not None and issubclass(guarded.error, plain.error)
        return None if is_caught else f"{guarded.error} in place of {plain.error}"
    if guarded.error is not None or guarded.remark:
        return f"{guarded.error or 'a finding'}: {guarded.remark}"
    if guarded.bits != plain.bits:
        return "other results"
    return next(iter(guarded.warnings - plain.warnings), None)


def compare(name, observe_under, tally):
    plain = observe_under(nullcontext)
    for tier, scope in TIERS.items():
        problems = dict(enumerate(map(difference, plain, observe_under(scope))))
        for index, problem in list(problems.items()):
            if WRONG_ON_PLAIN_TORCH.match(f"{name}: {problem}"):
                tally[tier, "repaired"] += 1
                del problems[index]
        if "other results" in problems.values():
            repeated = observe_under(nullcontext)
            unstable = [index for index in problems if plain[index].bits != repeated[index].bits]
            tally[tier, "unstable"] += len(unstable)
            problems = {index: problem for index, problem in problems.items() if index not in unstable}
        tally.update((tier, "differ" if problem else "agree") for problem in problems.values())
        if unbound := containment.bugs.pop(BINDING.name, None):
            problems[-1] = unbound
            tally[tier, "differ"] += 1
        for index, problem in [item for item in problems.items() if item[1]][:1]:
            print(f"{name}, sample {index}, {tier} tier: {problem}", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.opinfo", description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="only the entries whose names match")
    parser.add_argument("--samples", type=int, default=sys.maxsize, help="thin each group to about so many")
    parser.add_argument("--bind", action="store_true", help="also bind every call to its schema, as a check would")
    arguments = parser.parse_args()
    if arguments.bind:
        BINDING.before(EVERY_OPERATOR)(lambda call, /: call.reads + call.writes)
        registry.register(BINDING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True, warn_only=True)  # this also fills fresh memory

    entries = [(f"{op.name}.{op.variant_test_name}".rstrip("."), groups_of_operator(op)) for op in op_db]
    entries += [(info.name, groups_of_layer(info)) for info in module_db]
    tally = Counter()
    for name, groups in entries:
        for group, make_samples, run in groups if re.search(arguments.k, name) else ():
            compare(f"{name} ({group})", partial(observe_group, make_samples, run, arguments.samples), tally)
    for tier in TIERS:
        agree, differ, unstable, repaired = (tally[tier, word] for word in ("agree", "differ", "unstable", "repaired"))
        print(f"{tier} tier: {agree} samples agree, {differ} differ, {unstable} differ even between plain runs")
        print(f"  {repaired} more are wrong on plain torch, and were repaired")
    if containment.bugs:
        print(f"checks had bugs: {containment.bugs}")
    return int(bool(containment.bugs) or any(tally[tier, "differ"] or not tally[tier, "agree"] for tier in TIERS))


if __name__ == "__main__":
    sys.exit(main())
