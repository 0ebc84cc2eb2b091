"""A precondition's trigger only saves time: whenever the check would object, the hooked call is refused."""

import random
from contextlib import suppress

import pytest
import torch

import safetensorops
from safetensorops import _hooks
from safetensorops._checking import handlers, preconditions
from safetensorops._checking.guards import Precondition
from safetensorops._hooks.triggers import ALWAYS, NEVER
from safetensorops._operators import schemas
from safetensorops._operators.binding import Binder
from safetensorops._operators.routes import ops_route
from safetensorops._runtime import engine
from tests import routes
from tests.cases.contracts import HAS_GROUPS

pytestmark = pytest.mark.skipif(not _hooks.backend().reads_layout, reason="triggers need the native core")

DRAWS = 200
INTEGERS = (torch.int32, torch.int64)


def integers(rng, *size, dtypes=INTEGERS, usual=range(4)):
    """Mostly usual values, with now and then one at an edge; and not always contiguous."""
    dtype = rng.choice(dtypes)
    limits = torch.iinfo(dtype)
    edges = [
        limits.min,
        limits.max,
        *(n for n in (-1, -1, 4, 5, 2**31, 2**32 - 1, 2**62) if limits.min <= n <= limits.max),
    ]
    pool = [rng.choice(edges if rng.random() < 0.3 else usual) for _ in range(2 * torch.Size(size).numel())]
    return torch.tensor(pool, dtype=dtype)[rng.choice([slice(1, None, 2), slice(len(pool) // 2)])].view(size)


def division(rng):
    dividend = integers(rng, 3, usual=[-(2**31), 7])
    tensor = integers(rng, 3, dtypes=(*INTEGERS, torch.int8, torch.uint8), usual=[1, 2])
    divisor = rng.choice([tensor, tensor, tensor[0], integers(rng, 1, usual=[-1, 2]).item()])
    return {"self": dividend, "other": divisor, "rounding_mode": rng.choice(["trunc", "trunc", "floor", None])}


def common_multiple(rng):
    dtypes = [rng.choice(INTEGERS)]
    lowest = torch.iinfo(dtypes[0]).min
    return {
        "self": integers(rng, 4, dtypes=dtypes, usual=[lowest, 6]),
        "other": integers(rng, 4, dtypes=dtypes, usual=range(-9, 9)),
    }


def scattering(rng):
    source = torch.ones(2)
    source = source.to_mkldnn() if torch.backends.mkldnn.is_available() and rng.random() < 0.5 else source
    operands = {"self": torch.ones(2), "dim": 0, "index": torch.arange(2), "reduce": "prod"}
    return operands | {"src": source, "source": source}


def bags(rng):
    return {"weight": torch.ones(2, 2), "indices": torch.arange(2), "offsets": integers(rng, rng.randrange(1, 4))}


def repetition(rng):
    operands = {"self": rng.choice([torch.ones(3), integers(rng, 3)]), "output_size": rng.choice([None, 3])}
    return operands | {"repeats": integers(rng, *rng.choice([(3,), (1,), ()]))}


def labelling(rng):
    targets = integers(rng, *rng.choice([(2, 2), (4,)]), dtypes=(*INTEGERS, torch.int16, torch.uint8))
    lengths = rng.choice([list, torch.tensor])
    return {
        "log_probs": torch.ones(6, 2, 4),
        "targets": targets.float() if rng.random() < 0.2 else targets,
        "input_lengths": lengths([6, 6]),
        "target_lengths": lengths([2, 2]),
    }


def packing(rng):
    operands = {"input": torch.ones(rng.randrange(1, 6), rng.randrange(1, 6)), "batch_first": rng.random() < 0.5}
    return operands | {"lengths": integers(rng, 2)}


def unpacking(rng):
    operands = {"data": torch.ones(4), "batch_first": False, "padding_value": 0, "total_length": -1}
    return operands | {"batch_sizes": integers(rng, rng.randrange(1, 4))}


def padding(rng):
    amounts = [rng.choice([0, 1, 3, -1, -3, 2**31, 2**63 - 1]) for _ in range(2)]
    return {"self": torch.ones(1, 1, 3), "pad": amounts, "mode": rng.choice(["constant", "circular"])}


def embedding_gradient(rng):
    operands = {
        "grad": torch.ones(2, 2),
        "grad_output": torch.ones(2, 2),
        "indices": integers(rng, 2),
        "num_weights": 4,
    }
    return operands | {"padding_idx": -1, "scale_grad_by_freq": rng.random() < 0.7, "sparse": False}


def observing(rng):
    names = "observer_on fake_quant_on running_min running_max scale zero_point".split()
    operands = {name: torch.ones(4)[:: rng.choice([1, 2])][:2] for name in names}
    operands |= {"self": torch.ones(2, 2), "averaging_const": 0.1, "quant_min": 0, "quant_max": 255}
    return operands | {"ch_axis": rng.choice([0, 5]), "per_row_fake_quant": rng.random() < 0.7}


def reinterpreting(rng):
    quantized = torch.quantize_per_tensor(torch.ones(4), 1.0, 0, torch.quint8)
    return {"self": rng.choice([torch.ones(4), quantized]), "dtype": torch.uint8}


def attending(rng):
    query, key, value = (torch.ones(1, rng.choice([0, 2, 2]), 2, 4) for _ in range(3))
    return {"query": query, "key": key, "value": value, "enable_gqa": rng.random() < 0.7}


def noise(rng):
    noise = torch.ones(8)[:: rng.choice([1, 2])][: rng.choice([2, 4, 4])]
    return {"self": torch.ones(4), "noise": noise, "training": rng.random() < 0.7}


def restriding(rng):
    return {"self": torch.ones(4), "size": [rng.choice([1, 2, 3])], "stride": [rng.choice([1, 2, -1, 2**31, 2**62])]}


def likelihood_gradient(rng):
    operands = {"grad_output": torch.ones(2), "self": torch.ones(2, 4), "target": integers(rng, 2), "weight": None}
    return operands | {"reduction": rng.choice([0, 0, 1, 2]), "ignore_index": -100, "total_weight": torch.ones(())}


def copying(rng):
    return {"self": rng.choice([torch.ones(2, 2), torch.ones(2, 2).to_sparse_csr()]), "src": torch.ones(2, 2)}


def saved_maxima(rng):
    plane = [1] * rng.randrange(2) + [rng.choice([1, 2]), rng.choice([2, 5])]
    size, ones = (1, *[1] * (len(plane) - 1), 2), [1] * len(plane)
    operands = {"grad_output": torch.ones(size), "self": torch.ones(1, *plane), "indices": integers(rng, *size)}
    windows = {"kernel_size": ones, "stride": ones, "padding": [0] * len(plane), "dilation": ones, "ceil_mode": False}
    return operands | windows | {"output_size": ones}


def closed_bags(rng):
    ends = torch.tensor([0, 9, rng.randint(0, 5)], dtype=rng.choice([torch.int32, torch.int64]))[::2]
    return {
        "weight": torch.ones(5, 2),
        "indices": torch.arange(4, dtype=ends.dtype),
        "offsets": rng.choice([ends, ends.clone()]),
        "scale_grad_by_freq": False,
        "mode": rng.choice([1, 2]),
        "sparse": False,
        "per_sample_weights": None,
        "include_last_offset": rng.random() < 0.8,
        "padding_idx": -1,
    }


def enlarging(rng):
    scales = dict.fromkeys(("scales", "scales_d", "scales_h", "scales_w"), rng.choice([None, 2.0, 1e-30]))
    return {"self": torch.ones(1, 1, 2), "output_size": [4], **scales}


SAMPLERS = {
    "aten::upsample_nearest1d.default": enlarging,
    **{
        f"aten::{name}_backward".format(dims): saved_maxima
        for name in ("adaptive_max_pool{}d", "max_pool{}d_with_indices", "fractional_max_pool{}d")
        for dims in (2, 3)
    },
    "aten::embedding_dense_backward": embedding_gradient,
    "aten::embedding_backward": embedding_gradient,
    "aten::fused_moving_avg_obs_fake_quant": observing,
    "aten::copy.default": copying,
    "aten::view.dtype": reinterpreting,
    "aten::scaled_dot_product_attention": attending,
    "aten::rrelu_with_noise": noise,
    "aten::as_strided_": restriding,
    "aten::nll_loss_backward": likelihood_gradient,
    "check_pad": padding,
    "check_rounded_division": division,
    "check_division": division,
    "check_common_multiple": common_multiple,
    "check_source": scattering,
    "check_scatter": scattering,
    "check_bag_order": bags,
    "check_closing_offset": closed_bags,
    "check_counts": repetition,
    "check_labels": labelling,
    "check_lengths": packing,
    "check_batch_sizes": unpacking,
}
"""What draws arguments for each precondition with a trigger, by its name or by a contract's first operator."""

TRIGGERED = [
    pytest.param(rule, guard, id=f"{rule.name}-{guard.targets[0]}")
    for rule in engine.RULES.values()
    for guard in rule.guards
    if isinstance(guard, Precondition) and guard.when not in (ALWAYS, NEVER)  # the latter is for devices alone
]


def would_object(rule, guard, schema, arguments):
    call = Binder(ops_route(schema.operator, schema.overload, None)).bind((), arguments)
    try:
        if call is not None:
            preconditions.apply(rule, guard, handlers.parameters_of(guard.function), call)
    except safetensorops.UnsafeOperationError:
        return True
    return False


@pytest.mark.parametrize(("rule", "guard"), TRIGGERED)
def test_trigger_fires_whenever_its_check_would_object(rule, guard):
    if str(guard.targets[0]) == "aten::scaled_dot_product_attention" and not HAS_GROUPS:
        pytest.skip("this torch has no grouped-query attention")
    rng, objections, missed = random.Random(0), 0, []
    draw = SAMPLERS.get(guard.function.__name__) or SAMPLERS[str(guard.targets[0])]
    overloads = [
        (schema, routes.eager_routes(schema))
        for operator in guard.targets
        for schema in handlers.schemas_checked(guard, operator, schemas.schemas_of(operator.name))
        if not schema.having(schemas.Role.OUT)
    ]
    with safetensorops.guard():
        for _ in range(DRAWS):
            (schema, spellings), drawn = rng.choice(overloads), draw(rng)
            arguments = {each.name: drawn.get(each.name, each.default) for each in schema.parameters}
            if any(value is schemas.REQUIRED for value in arguments.values()):
                continue
            if would_object(rule, guard, schema, arguments):
                objections += 1
                for name, route in spellings.items():
                    with suppress(safetensorops.UnsafeOperationError), routes.Stop():
                        with suppress(routes.StoppedError):
                            route(arguments)
                        missed.append((name, arguments))
    assert not missed, missed[0]
    assert objections >= 5, "the draws hardly reach the hazard"
