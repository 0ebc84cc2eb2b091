"""SIGTERM leaves a record of every thread, and then does what it would have done."""

import asyncio
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import pytest
import torch

import safetensorops
from tests.core.support import needs_native
from tests.isolation import isolated
from tests.production.programs import records

pytestmark = [needs_native, pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signal")]


def terminate():
    signal.raise_signal(signal.SIGTERM)


def as_rank(folder, program, is_guarded):
    def start():
        if is_guarded:
            os.environ["SAFETENSOROPS_REPORT"] = str(folder)
            safetensorops.install("log")
            torch.nn.MaxPool2d(-1)  # so that this worker has a file

    program(start)


def without_a_handler(start):
    start()
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    terminate()


def with_an_earlier_handler(start):
    signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
    start()
    terminate()


def with_a_later_handler(start):
    start()
    heard = []
    assert signal.signal(signal.SIGTERM, lambda number, _: heard.append(number)) is signal.SIG_DFL
    terminate()
    assert heard == [signal.SIGTERM]


def with_a_handler_that_passes_it_on(start):
    def handler(*_):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTERM)

    start()
    signal.signal(signal.SIGTERM, handler)
    terminate()


def with_an_event_loop(start):
    async def serve():
        stopped = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.set)
        terminate()
        await stopped.wait()

    start()
    asyncio.run(serve())


def with_a_read_to_interrupt(start):
    start()
    signal.signal(signal.SIGTERM, lambda *_: os._exit(8))
    threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGTERM]).start()
    os.read(os.pipe()[0], 1)


def with_the_signal_ignored(start):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    start()
    terminate()
    assert subprocess.run(["sh", "-c", "kill $$"]).returncode == 0


@pytest.mark.parametrize(
    ("program", "ending"),
    [
        (without_a_handler, ("crash", "SIGTERM")),
        (with_an_earlier_handler, ("crash", "7")),
        (with_a_later_handler, ("ok", "")),
        (with_a_handler_that_passes_it_on, ("crash", "SIGTERM")),
        (with_an_event_loop, ("ok", "")),
        (with_a_read_to_interrupt, ("crash", "8")),
        (with_the_signal_ignored, ("ok", "")),
    ],
)
def test_signal_does_what_it_would_have_done(folder, program, ending):
    assert [isolated(partial(as_rank, folder, program, is_on))[:2] for is_on in (False, True)] == [ending, ending]
    stacks = [record["threads"][0]["stack"] for record in records(folder) if record["kind"] == "termination"]
    if program is with_the_signal_ignored:
        assert not stacks
    else:
        assert program.__name__ in [frame["function"] for frame in stacks[0]]


def stuck_in_an_operator(folder):
    def kernel(table):
        has_begun.set()
        time.sleep(60)

    def prefetch():
        torch.ops.shop.stall(torch.ones(2, 3))

    os.environ["SAFETENSOROPS_REPORT"] = str(folder)
    has_begun, shop = threading.Event(), torch.library.Library("shop", "DEF")
    shop.define("stall(Tensor table) -> ()")
    shop.impl("stall", kernel, "CompositeExplicitAutograd")
    safetensorops.install()
    os.environ["RANK"] = "3"
    threading.Thread(target=prefetch).start()
    has_begun.wait()
    terminate()


def test_each_thread_and_its_call_are_recorded(folder, cli):
    assert isolated(partial(stuck_in_an_operator, folder)).detail == "SIGTERM"
    (terminated,) = json.loads(cli("report", "--json", folder)[1])["terminations"]
    main, other = terminated["threads"]
    assert (terminated["rank"], main["stack"][-1]["function"], main["operation"]) == (3, "terminate", None)
    assert "shop.stall" in other["operation"] and other["operands"][0]["sizes"] == [2, 3]
    assert f"another thread: {__file__}:{other['stack'][-1]['line']}, torch.ops.shop.stall" in cli("report", folder)[1]


def among_busy_threads(start):
    def recurse(depth):
        return recurse(depth - 1) if depth else torch.ones(200, 200).sum()

    def churn():
        while True:
            thread = threading.Thread(target=recurse, args=[100])
            thread.start()
            thread.join()

    start()
    heard = []
    signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
    for _ in range(4):
        threading.Thread(target=churn, daemon=True).start()
    for _ in range(20):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.01)
    assert heard


def test_threads_may_come_and_go_and_the_file_stays_small(folder):
    assert isolated(partial(as_rank, folder, among_busy_threads, True)).outcome == "ok"
    assert [record["kind"] for record in records(folder)].count("termination") == 8


def end_a_pool(start):
    start()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map_async(time.sleep, [60, 60])
        time.sleep(0.2)


def test_workers_of_a_pool_leave_no_file(folder):
    assert isolated(partial(as_rank, folder, end_a_pool, True)).outcome == "ok"
    assert len(list(folder.iterdir())) == 1
