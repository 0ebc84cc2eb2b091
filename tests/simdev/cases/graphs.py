"""A graph is replayed after something that it uses has gone."""

import gc
import threading
from functools import partial

import torch
from torch import nn

from tests.simdev import cases
from tests.simdev.rigs import N, device, host, pinned, resident, settle
from tests.standin.runtime import making

STALE = "stale-graph"

repaired, noticed, lookalike = (partial(kind, on="cuda") for kind in (cases.repaired, cases.noticed, cases.lookalike))


def captured(work, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = work()
    return graph, result


def weight(value):
    return nn.Parameter(resident(value), requires_grad=False)


def replayed(graph, result, value=7.0):
    graph.replay()
    settle(result, value=value)


@noticed(STALE)
def input_rebound():
    inputs = {"tokens": resident(1.0)}
    graph, result = captured(lambda: inputs["tokens"].clone())
    inputs["tokens"] = resident()
    replayed(graph, result)


@noticed(STALE)
def state_rebound_inside_the_capture():
    state, new = [resident(1.0)], resident()

    def step():
        former, state[0] = state[0].clone(), new.clone()
        return former

    graph, former = captured(step)
    graph.replay()
    replayed(graph, former)


@noticed(STALE)
def weight_replaced_by_data():
    parameter = weight(1.0)
    graph, result = captured(parameter.clone)
    parameter.data = resident()
    replayed(graph, result)


@noticed(STALE)
def weight_replaced_while_a_state_dict_keeps_the_old_one():
    layer = nn.ParameterDict({"weight": weight(1.0)})
    graph, result = captured(layer.weight.clone)
    _backup = layer.state_dict()
    layer.weight.data = resident()
    replayed(graph, result)


@noticed(STALE)
def weights_loaded_with_assign():
    layer = nn.ParameterDict({"weight": weight(1.0)})
    graph, result = captured(lambda: layer.weight.clone())
    layer.load_state_dict({"weight": resident()}, assign=True)
    replayed(graph, result)


def workspace_moved(move):
    source, workspace = resident(), resident(0.0)
    graph, _ = captured(lambda: workspace.copy_(source))
    move(workspace)
    replayed(graph, workspace[:N])


@noticed(STALE)
def workspace_grown():
    workspace_moved(lambda workspace: workspace.resize_(1 << 20))


@noticed(STALE)
def workspace_grown_as_an_out():
    workspace_moved(lambda workspace: torch.zeros(1 << 20, out=workspace.resize_(0)))


@noticed(STALE)
def workspace_pointed_at_other_memory():
    workspace_moved(lambda workspace: workspace.set_(resident(0.0)))


@repaired(STALE, is_silent=True, is_only_prevented=True)
def host_end_of_a_captured_copy_dropped():
    sources, result = [host()], resident(0.0)
    graph, _ = captured(lambda: result.copy_(sources.pop(), non_blocking=True))
    replayed(graph, result)


@repaired(STALE, is_silent=True, is_only_prevented=True)
def graph_dropped_before_its_upload_has_run():
    sources, result = [host()], resident(0.0)
    graph, _ = captured(lambda: result.copy_(sources.pop(), non_blocking=True))
    torch.cuda._sleep(10**9)
    graph.replay()
    del graph
    gc.collect()
    settle(result)


@lookalike(STALE)
def inputs_refilled_and_temporaries_dropped():
    static = resident(0.0)
    graph, result = captured(lambda: torch.zeros_like(static).copy_(static.clone()).clone())
    for value in (1.0, 7.0):
        static.copy_(resident(value))
        with making(host_waits=0, kernels=0, event_records=0, queries=0):
            graph.replay()
        settle(result, value=value)


@lookalike(STALE)
def graphs_share_a_pool_and_drop_what_passes_between_them():
    static, pool = resident(), torch.cuda.graph_pool_handle()
    first, hidden = captured(static.clone, pool=pool)
    second, result = captured(hidden.clone, pool=pool)
    del hidden
    first.replay()
    replayed(second, result)


@lookalike(STALE)
def gradients_of_a_captured_step_set_to_none():
    layer, batch = nn.Linear(N, 4).to(device()), resident()
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    with torch.cuda.stream(torch.cuda.Stream()):
        layer(batch).sum().backward()
    torch.cuda.synchronize()
    optimizer.zero_grad()
    graph, _ = captured(lambda: (layer(batch).sum().backward(), optimizer.step()))
    optimizer.zero_grad()
    graph.replay()


@lookalike(STALE)
def captured_again_after_its_input_was_replaced():
    static = resident(1.0)
    graph, _ = captured(static.clone)
    static = resident()
    graph.reset()
    with torch.cuda.graph(graph):
        result = static.clone()
    replayed(graph, result)


@lookalike(STALE)
def stale_graph_is_never_replayed():
    old, new = resident(1.0), resident()
    _stale, (graph, result) = captured(old.clone), captured(new.clone)
    del old
    replayed(graph, result)


@lookalike(STALE)
def weight_swapped_out_and_back():
    parameter, average = weight(7.0), resident(1.0)
    graph, result = captured(parameter.clone)
    backup, parameter.data = parameter.data, average
    parameter.data = backup
    replayed(graph, result)


@lookalike(STALE)
def tensor_that_only_lent_its_shape_dropped():
    models, source = [resident(0.0)], resident()
    graph, result = captured(lambda: torch.empty_like(models.pop()).copy_(source))
    replayed(graph, result)


@lookalike(STALE)
def another_thread_drops_its_tensors_during_the_capture():
    source, others, side = resident(), [resident(1.0), resident(0.0)], torch.cuda.Stream()

    def copy():
        with torch.cuda.stream(side):
            others[0].copy_(others.pop())
        others.clear()

    def work():
        (thread := threading.Thread(target=copy)).start()
        thread.join()
        return source.clone()

    replayed(*captured(work, capture_error_mode="thread_local"))


@lookalike(STALE, needs_numpy=True)
def captured_upload_reads_its_buffer_at_each_replay():
    staging, result = pinned().zero_(), resident(0.0)
    array = staging.numpy()
    graph, _ = captured(lambda: result.copy_(staging, non_blocking=True))
    array[:] = 7
    replayed(graph, result)


@lookalike(STALE, needs_numpy=True)
def captured_download_is_sent_on_after_the_replay():
    staging, source = pinned().zero_(), resident()
    staging.numpy()
    graph, _ = captured(lambda: staging.copy_(source, non_blocking=True))
    graph.replay()
    settle(staging.cuda(non_blocking=True))


@lookalike(STALE)
def graphed_module_trains():
    layer = torch.cuda.make_graphed_callables(nn.Linear(N, 4).to(device()), (resident(),))
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    for _ in range(3):
        layer(resident()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
