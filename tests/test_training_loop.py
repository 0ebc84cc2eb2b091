"""Optimizers, ties, snapshots and autocast: each mistake in several spellings, and what only resembles it."""

import collections
import copy
import inspect
import sys
import weakref

import pytest
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, prune

import safetensorops
from safetensorops._checking import modules
from tests.cases import training as cases
from tests.cases.training import BATCH, TOKENS, descent, fit, network, tied
from tests.training import collector, found_in, line_with, rules_of

MISTAKES = []
CORRECT, correct = collector()


@pytest.fixture(autouse=True)
def skip_what_torch_2_0_cannot_do(request):
    parameters = getattr(getattr(request.node, "callspec", None), "params", {})
    assigns = parameters.get("assign", "assign=True" in inspect.getsource(parameters.get("program", request.function)))
    if assigns and not cases.CAN_ASSIGN:
        pytest.skip("this torch cannot load by assignment")
    if torch.__version__ < "2.1" and parameters.get("program") in LOAD_AN_OPTIMIZER:
        pytest.skip("this torch copies an optimizer's state as it loads it")
    may_have_compiled = torch.__version__ < "2.1" and "torch._dynamo" in sys.modules
    if may_have_compiled and torch._dynamo.eval_frame.TorchPatcher.patch.cache_info().currsize:
        pytest.skip("this torch's compiler has taken the profiler's range off each optimizer's step")


def mistake(rule, *, names, cause=None):
    """The finding's message must have `names`, and its cause must be the first line that has the text `cause`."""
    return lambda program: MISTAKES.append(pytest.param(program, rule, names, cause, id=program.__name__)) or program


# stale-optimizer


@mistake("stale-optimizer", names="Sequential.3.bias:", cause="bias = nn")
def bias_replaced_in_mid_training():
    model = network()
    fit(model, optimizer := descent(model))
    model[3].bias = nn.Parameter(torch.zeros(1))
    fit(model, optimizer, steps=12)


@mistake("stale-optimizer", names="or 5 more", cause="assign=")
def loaded_by_assignment():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    model.load_state_dict(network().state_dict(), assign=True)
    fit(model, optimizer)


@mistake("stale-optimizer", names="or 5 more", cause="deepcopy")
def model_replaced_by_its_copy():
    model = network()
    optimizer = descent(model)
    model = copy.deepcopy(model)
    fit(model, optimizer)


@mistake("stale-optimizer", names="Sequential.3.", cause="model[3] =")
def gradients_come_in_a_closure_after_an_empty_step():
    model = network()
    optimizer = descent(model)
    model[3] = nn.Linear(3, 7)
    optimizer.step()
    optimizer.step(lambda: model(BATCH).sum().backward())


@correct
def head_is_dropped_from_a_backbone_that_nobody_trains():
    model = network()
    optimizer = descent(model[2:])
    del model[3]
    nn.Linear(1, 1)
    fit(model, optimizer)


@correct
def new_head_has_an_optimizer_of_its_own():
    model = network()
    first = descent(model)
    model[3] = nn.Linear(3, 1)
    second = descent(model[3])
    fit(model, first)
    second.step()


@correct
def unused_layer_beside_a_later_critic_that_nobody_trains():
    model = nn.ModuleList([network(), nn.Linear(1, 1)])
    optimizer, critic = descent(model), nn.Linear(1, 1)
    fit(lambda inputs: critic(model[0](inputs)), optimizer)


@correct
def weight_is_tied_or_parametrized_after_the_optimizer():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer = descent(model)
    model[1].weight = model[0].weight
    prune.l1_unstructured(model[2], "weight", 2)
    fit(model, optimizer)


@correct
def inputs_are_optimised_through_a_later_network():
    image, spare = nn.Parameter(torch.ones(2, 4)), nn.Parameter(torch.ones(7))
    optimizers = torch.optim.SGD([image, spare], lr=0.1), torch.optim.SGD([spare], lr=0.1)
    model = network()
    for optimizer in optimizers:
        fit(model, optimizer, image)
    first, second = nn.Parameter(torch.ones(2, 4)), nn.Parameter(torch.ones(2, 4))
    optimizer, model = torch.optim.SGD([first, second], lr=0.1), network()
    optimizer.step()
    fit(lambda _: model(first + second), optimizer)


@correct
def lazy_layer_and_a_later_model():
    model = nn.ModuleList([network(), nn.LazyLinear(1)])
    optimizer = descent(model)
    network()
    fit(model[0], optimizer)


def test_heap_is_walked_once_for_a_suspicion_and_never_without(monkeypatch):
    walks, walk = [], modules.live_instances
    monkeypatch.setattr(modules, "live_instances", lambda *kinds: walks.append(kinds) or walk(*kinds))
    found_in(lambda: None, "stale-optimizer")
    model = nn.ModuleList([network(), nn.Linear(1, 1)])
    fit(model[0], optimizer := descent(model))
    assert not walks
    for _ in range(3):
        nn.Linear(1, 1)
        fit(model[0], optimizer)
    assert len(walks) == 1


# unregistered-parameter


@mistake("unregistered-parameter", names="Linear.gain ")
def parameter_is_scaled_and_reshaped():
    nn.Linear(1, 1).gain = (nn.Parameter(torch.ones(4)) * 0.1).view(2, 2)


@mistake("unregistered-parameter", names="Gated.gate ", cause="self.gate =")
def parameter_passes_through_a_variable():
    class Gated(nn.Linear):
        def __init__(self):
            super().__init__(4, 1)
            gate = nn.Parameter(torch.ones(1, dtype=torch.float64))
            self.gate = gate.float()

    model = Gated()
    fit(lambda inputs: model(inputs) * model.gate, descent(model))


@correct
def attributes_are_computed_from_registered_parameters():
    model = nn.Sequential(nn.Linear(4, 3), parametrizations.spectral_norm(nn.Linear(3, 3)), nn.Linear(3, 1))
    prune.random_unstructured(model[0], "weight", 1)
    gain = nn.Parameter(torch.ones(1))
    model.doubled = gain * 2
    model.gain, model.same = gain, nn.Parameter(torch.ones(1)).to("cpu")
    model.latest = model(BATCH)
    del gain
    fit(model, descent(model))


@correct
def parameter_outside_the_module_has_an_optimizer():
    model, raw = network(), [nn.Parameter(torch.ones(1))]
    model.shift = raw[0].view(())
    fit(lambda inputs: model(inputs) + model.shift, torch.optim.SGD([raw.pop()], lr=0.1))


# lost-tie


@mistake("lost-tie", names="Sequential.0.weight and Sequential.1.weight", cause="to_empty")
def emptied_layer_by_layer_and_then_loaded_by_assignment():
    model = tied("meta")
    for layer in model:
        layer.to_empty(device="cpu")
    model.load_state_dict(tied().state_dict(), assign=True)
    fit(model, descent(model), TOKENS)


@mistake("lost-tie", names="Sequential.0.weight and Sequential.1.weight", cause="assign=")
def resumed_by_assignment_while_another_model_trains():
    model, other = tied(), network()
    model.load_state_dict(tied().state_dict(), assign=True)
    fit(other, descent(other))
    fit(model, descent(model), TOKENS)


@correct
def tie_survives_or_is_undone_on_purpose():
    kept, shared, untied = tied().double().to_empty(device="cpu"), tied("meta"), tied("meta")
    kept.load_state_dict(tied().state_dict())
    shared.load_state_dict(tied().state_dict(keep_vars=True), assign=True)
    untied.load_state_dict(tied().state_dict(), assign=True)
    untied[1].weight = nn.Parameter(untied[0].weight.detach().clone())
    for model in kept, shared, untied:
        fit(model, descent(model), TOKENS)


@correct
def halves_stay_frozen_under_a_new_head():
    model = tied("meta")
    model.load_state_dict(tied().state_dict(), assign=True)
    model.requires_grad_(False).append(nn.Linear(5, 1))
    fit(model, descent(model), TOKENS)


@correct
def slices_of_one_buffer_are_loaded_twice():
    flat = torch.ones(2, 4, 4)
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    for _ in range(3):
        model.load_state_dict({"0.weight": flat[0], "1.weight": flat[1]}, assign=True)
    fit(model, descent(model))


# aliased-snapshot and shared-optimizer-state

REBUILT = {
    "copy": copy.copy,
    "views": lambda state: {name: value.view_as(value) for name, value in state.items()},
    "float": lambda state: {name: value.detach().float().contiguous() for name, value in state.items()},
}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("rebuild", REBUILT.values(), ids=REBUILT)
def test_snapshot_however_it_was_rebuilt(rebuild, assign):
    def program():
        model = network()
        for _ in range(2):
            model.state_dict()
            fit(model, optimizer := descent(model))
            model.load_state_dict(rebuild(model.state_dict()))
        assert not safetensorops.findings()
        best = rebuild(model.state_dict())
        fit(model, optimizer)
        model.load_state_dict(best, **{"assign": True} if assign else {})

    (finding,) = found_in(program, "aliased-snapshot")
    assert (finding.rule, finding.count, finding.cause) == ("aliased-snapshot", 1, line_with(program, "best ="))


ALIASES = {
    "detach": Tensor.detach,
    "data": lambda value: value.data,
    "clamped data": lambda value: value.data.clamp_(-1, 1),
    "detached data": lambda value: value.data.detach(),
    "view": lambda value: value[:],
    "detached view": lambda value: value[:].detach(),
    "parameter": lambda value: nn.Parameter(value, requires_grad=False),
}


@pytest.mark.parametrize("layers", [2, 200])
@pytest.mark.parametrize("source", [nn.Module.named_parameters, lambda model: model.state_dict().items()])
@pytest.mark.parametrize("alias_of", ALIASES.values(), ids=ALIASES)
def test_aliases_that_are_taken_after_the_step_are_no_snapshot(alias_of, source, layers):
    def program():
        model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers)))
        optimizer = descent(model)
        for _ in range(8):
            model.state_dict()  # its tensors die, and leave their addresses to later ones
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            model.load_state_dict({name: alias_of(value) for name, value in source(model)})

    assert not found_in(program, "aliased-snapshot")


@mistake("aliased-snapshot", names="0", cause="best =")
def snapshot_of_weights_whose_version_never_moves():
    model = nn.ParameterList([torch.ones(2)])
    best = model.state_dict()
    model[0].grad = torch.ones(2)
    ThroughData(model.parameters(), {}).step()
    model.load_state_dict(best)


class ThroughData(torch.optim.Optimizer):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.grad)


@mistake("aliased-snapshot", names="0.weight", cause="best =")
def snapshot_is_detached_again_as_it_is_loaded():
    model = network()
    best = model.state_dict()
    fit(model, descent(model))
    model.load_state_dict({name: value.detach() for name, value in best.items()})


@mistake("aliased-snapshot", names="0.weight", cause="best =")
def snapshot_is_put_together_on_two_lines():
    model = network()
    best = model.state_dict()
    best["0.bias"] = model[0].bias.detach()
    fit(model, descent(model))
    model.load_state_dict(best)


@mistake("aliased-snapshot", names="0.weight", cause="best =")
def last_checkpoint_is_taken_after_the_best():
    model = network()
    best = {name: value.detach() for name, value in model.named_parameters()}
    fit(model, optimizer := descent(model))
    last = model.state_dict()
    del optimizer
    model.load_state_dict(best)
    model.load_state_dict(last)


@mistake("aliased-snapshot", names="Adam's own state", cause="saved =")
def optimizer_is_restored_after_a_search_for_the_rate():
    model = network()
    fit(model, optimizer := torch.optim.Adam(model.parameters()))
    saved = optimizer.state_dict()
    fit(model, optimizer)
    optimizer.load_state_dict(saved)


@correct
def cached_state_dict_is_filled_from_a_checkpoint_and_loaded():
    model = network()
    cached = model.state_dict()
    fit(model, optimizer := descent(model))
    for name, value in network().state_dict().items():
        cached[name].copy_(value)
    model.load_state_dict(cached)
    fit(model, optimizer)


@correct
def cached_state_dict_has_more_tensors_than_the_history_holds():
    model = nn.ParameterList(torch.ones(1) for _ in range(5000))
    cached = model.state_dict()
    sum(model).backward()
    descent(model).step()
    for value in cached.values():
        value.copy_(torch.zeros(1))
    model.load_state_dict(cached)


@correct
def cached_state_dict_is_edited_through_other_aliases():
    for alias_of in (lambda value: value.data, torch.flatten, lambda value: value[:1]):
        model = network()
        cached = model.state_dict()
        fit(model, descent(model))
        for value in cached.values():
            alias_of(value).zero_()
        model.load_state_dict(cached)


@correct
def only_another_model_has_stepped():
    model, other = network(), network()
    state = model.state_dict()
    fit(other, optimizer := descent(other))
    model.load_state_dict(state)
    fit(other, optimizer)


@correct
def master_weights_alias_their_float_layers():
    model = network()
    masters = [each.detach().float().requires_grad_() for each in model.parameters()]
    torch.optim.SGD(masters, lr=0.1).step()
    for each, master in zip(model.parameters(), masters, strict=True):
        each.data.copy_(master.data)


@mistake("shared-optimizer-state", names="18 tensors", cause="load_state_dict")
def branch_of_a_run_takes_over_its_moments():
    model = network()
    fit(model, optimizer := torch.optim.Adam(model.parameters()))
    branch = copy.deepcopy(model)
    (second := torch.optim.Adam(branch.parameters())).load_state_dict(optimizer.state_dict())
    fit(model, optimizer)
    fit(branch, second)


@correct
def state_is_copied_or_its_giver_retires():
    model = network()
    fit(model, old := descent(model, momentum=0.9))
    (copied := descent(model, momentum=0.9)).load_state_dict(copy.deepcopy(old.state_dict()))
    (heir := descent(model, momentum=0.9)).load_state_dict(old.state_dict())
    for optimizer in copied, heir, copied:
        fit(model, optimizer)


LOAD_AN_OPTIMIZER = (optimizer_is_restored_after_a_search_for_the_rate, branch_of_a_run_takes_over_its_moments)


@pytest.mark.parametrize(("program", "rule", "names", "cause"), MISTAKES)
def test_mistake_is_found_once(program, rule, names, cause):
    (finding,) = found_in(program, rule)
    assert (finding.rule, finding.count, finding.cause) == (rule, 1, cause and line_with(program, cause))
    assert names in finding.message


@pytest.mark.parametrize(("program", "rule", "names", "cause"), MISTAKES)
def test_strict_tier_refuses(program, rule, names, cause):
    with pytest.raises(safetensorops.UnsafeOperationError, match=rule):
        found_in(program, rule, strict=True)


@pytest.mark.parametrize("program", CORRECT)
def test_correct_program_is_left_alone(program):
    assert found_in(program, strict=True) == []


def test_nothing_is_kept_alive(without_gc):
    safetensorops.install()
    model = tied("meta")
    model.load_state_dict(tied().state_dict(), assign=True)
    fit(model, optimizer := descent(model, momentum=0.9), TOKENS)
    optimizer.load_state_dict(optimizer.state_dict())
    references = [weakref.ref(each) for each in (model, model[0].weight, optimizer)]
    del model, optimizer
    assert [reference() for reference in references] == [None] * 3


# stale-autocast


def trained_in_autocast(*, blocks, steps, **options):
    torch.manual_seed(0)
    model = network()
    optimizer = descent(model)
    for _ in range(blocks):
        with torch.autocast("cpu", **options):
            fit(model, optimizer, steps=steps)
    return [each.tolist() for each in model.parameters()]


def test_repaired_loop_computes_what_a_correct_one_does():
    expected = trained_in_autocast(blocks=3, steps=1)
    found_in(lambda: None, "stale-autocast")
    assert trained_in_autocast(blocks=3, steps=1) == expected
    assert trained_in_autocast(blocks=1, steps=3, cache_enabled=False) == expected
    assert not safetensorops.findings()
    assert trained_in_autocast(blocks=1, steps=3) == expected
    assert [(each.rule, each.repaired) for each in safetensorops.findings()] == [("stale-autocast", True)]


def test_without_repairs_the_casts_stay():
    plain = trained_in_autocast(blocks=1, steps=3)
    found_in(lambda: None, "stale-autocast", policy="log", repair=False)
    assert trained_in_autocast(blocks=1, steps=3) == plain != trained_in_autocast(blocks=3, steps=1)
    assert [(each.rule, each.repaired) for each in safetensorops.findings()] == [("stale-autocast", False)]
    with pytest.raises(safetensorops.UnsafeOperationError, match="stale-autocast"):
        found_in(cases.one_autocast_block_round_the_loop, repair=False)


def test_step_in_a_block_that_turns_autocast_off():
    def program():
        model = network()
        with torch.autocast("cpu"):
            (before := model(BATCH)).sum().backward()
            with torch.autocast("cpu", enabled=False):
                descent(model).step()
            assert not torch.equal(model(BATCH), before)

    assert rules_of(found_in(program, "stale-autocast")) == ["stale-autocast"]


def test_guards_that_are_on_only_inside_each_block():
    model = network()
    optimizer = descent(model, momentum=0.9)
    for _ in range(2):
        state = optimizer.state_dict()
        with torch.autocast("cpu"), safetensorops.guard():
            optimizer.load_state_dict(state)
            fit(model, optimizer, steps=1)
    assert not safetensorops.findings()


def test_program_that_clears_the_casts_itself():
    def program():
        model, other = network(), network()
        with torch.autocast("cpu"):
            for _ in range(2):
                fit(model, descent(model), steps=1)
                other(BATCH)
                torch.clear_autocast_cache()

    assert found_in(program) == []


# skipped-first-step


@pytest.mark.skipif(not cases.FUSES_ON_CPU, reason="this torch has no fused SGD on the CPU")
def test_skipped_first_step_is_refused_without_repairs():
    with pytest.raises(safetensorops.UnsafeOperationError, match="skipped-first-step"):
        found_in(lambda: cases.scaled_steps([torch.inf]), repair=False)


# The compiler


@pytest.mark.skipif(not hasattr(torch, "compiler"), reason="this torch predates torch.compiler")
def test_compiled_training_has_the_same_graphs_and_switching_recompiles_nothing():
    dynamo = pytest.importorskip("torch._dynamo")

    def observe(*tiers):
        dynamo.reset()
        dynamo.utils.counters.clear()
        torch.manual_seed(0)
        graphs, model = [], nn.Linear(4, 1)
        optimizer = descent(model, momentum=0.9)

        @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
        def step():
            model.latest = model(BATCH)
            model.latest.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            model.load_state_dict(model.state_dict())

        for options in tiers:
            safetensorops.uninstall() if options is None else safetensorops.install(**options)
            step()
            optimizer.load_state_dict(optimizer.state_dict())
        reasons = collections.Counter(dynamo.utils.counters["graph_break"]).elements()
        return len(graphs), sorted(reason.splitlines()[0] for reason in reasons), model.weight.tolist()

    plain = observe(None, None, None, None)
    assert observe({}, None, {"strict": True}, {}) == plain, dict(dynamo.utils.counters["graph_break"])
    assert not safetensorops.findings()
