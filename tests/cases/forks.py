"""Children that are forked once the parent has run a parallel operation."""

import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.data import DataLoader

from safetensorops._findings import context
from tests.cases import lookalike, repaired

RULE = "forked-thread-pool"


def compute():
    assert torch.zeros(1 << 18).exp().sum() == 1 << 18


def start_pool():
    torch.set_num_threads(3)
    compute()


def limit_time():
    """A child that is left to hang gets little."""
    signal.alarm(30 if context.policy_of(RULE) != "off" and context.policies().repair else 1)


def in_child(work, fork=os.fork):
    if (child := fork()) == 0:
        limit_time()
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0, "the child hung or failed"


def computes_with_three_threads():
    before = len(os.listdir("/proc/self/task"))
    compute()
    assert torch.get_num_threads() == 3 and len(os.listdir("/proc/self/task")) == before + 2


@repaired(RULE)
def child_keeps_its_threads():
    start_pool()
    in_child(computes_with_three_threads)
    compute()


@repaired(RULE)
def grandchild_of_a_busy_child():
    start_pool()
    in_child(lambda: (compute(), in_child(computes_with_three_threads)))


@repaired(RULE)
def forked_by_another_thread():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (start_pool(), in_child(compute))).result()


@repaired(RULE)
def child_on_a_terminal():
    start_pool()
    in_child(compute, fork=lambda: os.forkpty()[0])


def multiply():
    limit_time()
    assert (torch.ones(300, 300) @ torch.ones(300, 300)).eq(300).all()


@repaired(RULE)
def matrix_product_in_a_process():
    start_pool()
    process = multiprocessing.get_context("fork").Process(target=multiply)
    process.start()
    process.join()
    assert process.exitcode == 0


@lookalike(RULE)
def parent_keeps_its_workers():
    start_pool()
    threads = os.listdir("/proc/self/task")
    in_child(lambda: None)
    compute()
    assert set(os.listdir("/proc/self/task")) <= set(threads)


@lookalike(RULE)
def child_of_a_parent_without_a_pool():
    torch.set_num_threads(3)
    in_child(computes_with_three_threads)


@lookalike(RULE)
def loader_workers_keep_to_one_thread():
    start_pool()
    loader = DataLoader(
        range(2), num_workers=1, collate_fn=lambda _: torch.get_num_threads(), multiprocessing_context="fork"
    )
    assert list(loader) == [1, 1]
