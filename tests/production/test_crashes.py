"""What a process leaves in the report when it dies of a signal."""

import calendar
import ctypes
import faulthandler
import json
import mmap
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch

import safetensorops
from tests.core.support import needs_native
from tests.isolation import isolated, python
from tests.production.programs import command, line_of, records, write
from tests.production.test_distributed_job import finished, torchrun

pytestmark = [
    needs_native,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="it needs Linux and a C compiler"),
    pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="the sanitizer takes the signals"),
]

OPERANDS = [
    {"argument": "0", "dtype": "float16", "sizes": [3, 2], "strides": [1, 3]},
    {"argument": "others[1]", "dtype": "int64", "sizes": [1, 1, 1, 1, 1, 2], "strides": [2, 2, 2, 2, 2, 1]},
]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    built = tmp_path_factory.mktemp("native") / 'fäulty "lib".so'
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-pthread", Path(__file__).with_name("faulty.c"), "-o", built], check=True
    )
    return str(built)


def guarded(folder, before, function, *arguments):
    os.environ["SAFETENSOROPS_REPORT"] = str(folder)
    before()
    safetensorops.install("log")
    function(*arguments)


@pytest.fixture
def crash(folder, cli):
    """Runs a function in a guarded child. Returns how that ended, and the one death that `report` knows of."""

    def run(function, *arguments, before=int):
        ending = isolated(partial(guarded, folder, before, function, *arguments))
        status, out, err = cli("report", "--json", folder)
        assert (status, err) == (1, ""), ending
        (death,) = json.loads(out)["deaths"]
        return ending.detail, death

    return run


def in_custom_operator(kernel):
    shop = torch.library.Library("shop", "DEF" if torch.__version__ < "2.1" else "FRAGMENT")
    shop.define("fault(Tensor input, int count, *, Tensor?[] others) -> ()")
    shop.impl("fault", lambda input, count, others: kernel(input) and None, "CompositeExplicitAutograd")
    others = [None, torch.ones(1, 1, 1, 1, 1, 2, dtype=torch.int64)]
    torch.ops.shop.fault(torch.ones(2, 3, dtype=torch.float16).t(), 5, others=others)


def call_native(library, name):
    in_custom_operator(lambda _: getattr(ctypes.CDLL(library), name)())


def functions_of(death):
    return [frame["function"] for frame in death["stack"] if frame["file"] == __file__]


@pytest.mark.parametrize(
    ("name", "signal_name"),
    [
        ("write_nowhere", "SIGSEGV"),
        ("copy_to_nowhere", "SIGSEGV"),
        ("overflow_stack", "SIGSEGV"),
        ("crash_together", "SIGSEGV"),
        ("raise_arithmetic", "SIGFPE"),
        ("raise_illegal", "SIGILL"),
        ("give_up", "SIGABRT"),
        ("smash_heap", "SIGABRT"),
    ],
)
def test_crash_explains_itself(crash, library, folder, name, signal_name):
    ended, death = crash(call_native, library, name)
    assert ended == death["signal"] == signal_name and len(records(folder)) == 1
    assert death["library"] == library and "shop.fault" in death["operation"] and death["operands"] == OPERANDS
    assert functions_of(death) == ["guarded", "call_native", "in_custom_operator", "<lambda>", "<lambda>"]
    assert death["place"] == f"{__file__}:{call_native.__code__.co_firstlineno + 1}"
    assert calendar.timegm(time.strptime(death["time"], "%Y-%m-%dT%H:%M:%SZ")) == int(death["timestamp"])
    assert 0 < time.time() - death["timestamp"] < 600


def scribble(library, target):
    def kernel(tensor):
        address = {"tensor": tensor._cdata, "code": id(scribble.__code__)}[target]
        ctypes.PyDLL(library).scribble_and_crash(ctypes.c_void_p(address), 176)

    in_custom_operator(kernel)


@pytest.mark.parametrize(("target", "operands", "frames"), [("tensor", OPERANDS[1:], 5), ("code", OPERANDS, 1)])
def test_what_is_damaged_is_left_out(crash, library, target, operands, frames):
    ended, death = crash(scribble, library, target)
    assert (ended, death["operands"], death["library"]) == ("SIGSEGV", operands, library)
    assert len(functions_of(death)) >= frames and functions_of(death)[-1] == "kernel"


def half_unreadable():
    memory = mmap.mmap(-1, 1 << 22)
    tensor = torch.frombuffer(memory, dtype=torch.float32)
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(tensor.data_ptr() + (3 << 20)), 1 << 20, 0)
    return tensor


def in_parallel_loop():
    torch.set_num_threads(2)
    half_unreadable() + 1


def in_second_thread():
    thread = threading.Thread(target=in_parallel_loop)
    thread.start()
    thread.join()


@pytest.mark.parametrize("function", [in_parallel_loop, in_second_thread])
def test_crash_in_a_thread_of_openmp(crash, function):
    ended, death = crash(function)
    assert (ended, death["native_thread"], functions_of(death)[-1]) == ("SIGSEGV", True, "in_parallel_loop")
    assert "add" in death["operation"] and death["operands"][0]["sizes"] == [1 << 20] and "torch" in death["library"]


def in_backward():
    torch.set_num_threads(1)
    weight = torch.ones(1 << 20, requires_grad=True)
    (weight * torch.ones(1 << 20)).backward(half_unreadable())


def test_crash_in_backward(crash):
    ended, death = crash(in_backward)
    assert (ended, functions_of(death)[-1]) == ("SIGSEGV", "in_backward") and "torch" in death["library"]


def load(library, start_method):
    os.environ["SAFETENSOROPS"] = "1"
    collate = partial(collate_badly, library)
    list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=collate, multiprocessing_context=start_method))


def collate_badly(library, batch):
    call_native(library, "write_nowhere")


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_crash_in_a_loader_worker(crash, library, start_method):
    error, death = crash(load, library, start_method)
    assert f"DataLoader worker (pid {death['pid']}) is killed by signal: Segmentation fault" in error or (
        f"DataLoader worker (pid(s) {death['pid']}) exited unexpectedly" in error
    )
    assert "collate_badly" in functions_of(death) and (death["library"], death["operands"]) == (library, OPERANDS)


def with_faulthandler(log, *arguments):
    faulthandler.enable(os.open(log, os.O_WRONLY | os.O_CREAT))
    if arguments:
        arguments[0](*arguments[1:])


@pytest.mark.parametrize("is_earlier", [True, False])
def test_faulthandler_has_its_say_too(crash, library, tmp_path, is_earlier):
    log, call = tmp_path / "log", (call_native, library, "write_nowhere")
    if is_earlier:
        ended, death = crash(*call, before=partial(with_faulthandler, log))
    else:
        ended, death = crash(with_faulthandler, log, *call)
    assert (ended, death["library"], log.read_text().count("Fatal Python error")) == ("SIGSEGV", library, 1)


def install_own_handler(library):
    ctypes.CDLL(library).install_own_handler()


def test_earlier_handler_learns_the_address(crash, library):
    assert crash(call_native, library, "write_nowhere", before=partial(install_own_handler, library))[0] == "24"


def read_truncated(file):
    file.write_bytes(bytes(1 << 16))
    with open(file, "rb") as opened:
        memory = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    subprocess.run(["truncate", "-s", "10", file], check=True)
    memory[1 << 15]


@pytest.mark.parametrize("is_raised_anew", [False, True])
def test_truncated_mapping_is_hinted_at(crash, tmp_path, is_raised_anew):
    call = read_truncated, tmp_path / "weights.pt"
    ended, death = crash(*(with_faulthandler, tmp_path / "log") * is_raised_anew, *call)
    assert (ended, death["hint"]) == ("SIGBUS", f"{call[1]} was truncated while it was mapped into memory")
    assert death["operation"] is None


def test_full_shared_memory_is_hinted_at(tmp_path, folder, cli):
    small = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=256k tmpfs /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*small, "true"], capture_output=True).returncode:
        pytest.skip("it needs a mount namespace of its own")
    source = """
        import resource, torch
        from multiprocessing.shared_memory import SharedMemory
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        batch = SharedMemory(create=True, size=1 << 20)
        batch.unlink()
        torch.frombuffer(batch.buf, dtype=torch.uint8).fill_(1)
    """
    program = write(tmp_path / "train.py", source)
    ended = subprocess.run([*small, sys.executable, "-m", "safetensorops", "run", program], capture_output=True)
    assert ended.returncode == -signal.SIGBUS and b"hint: /dev/shm is full" in ended.stderr


def after_reusing_the_descriptor(library, weights):
    from safetensorops._findings.reports import current

    torch.nn.MaxPool2d(-1)
    os.dup2(os.open(weights, os.O_RDWR), current._writer._file._descriptor)
    fault = ctypes.CDLL(library).write_nowhere
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    fault()


def test_handler_needs_none_of_the_programs_descriptors(crash, library, tmp_path):
    weights = write(tmp_path / "weights.pt", "weights")
    ended, death = crash(after_reusing_the_descriptor, library, weights)
    assert (ended, death["library"], weights.read_text()) == ("SIGSEGV", library, "weights")


def test_signal_that_the_program_survives_is_no_death_and_its_status_is_kept(tmp_path, folder, cli):
    source = """
        import os, signal, sys
        signal.signal(signal.SIGABRT, lambda *_: print("handled"))
        import torch
        if os.fork() == 0:
            os.environ["RANK"] = "1"
            sys.exit(3)
        os.wait()
        os.kill(os.getpid(), signal.SIGABRT)
    """
    ended = python(write(tmp_path / "train.py", source), env={"SAFETENSOROPS": "1", "RANK": "0"})
    assert (ended.returncode, ended.stdout) == (0, "handled\n")
    assert cli("report", folder)[0] == 0
    assert cli("report", "--expect-ranks", 2, folder)[1].endswith("but:\n    rank 1: ended with status 3\n")


def start_machine(library):
    ctypes.CDLL(library).start_machine()


def crash_after_faults_on_purpose(library, jumps, name):
    signal.setitimer(signal.ITIMER_REAL, 500, 300)
    for _ in range(1000):
        ctypes.CDLL(library).fault_on_purpose(jumps)
    left, interval = signal.getitimer(signal.ITIMER_REAL)
    assert 400 < left < 500 and interval == 300
    call_native(library, name)


@pytest.mark.parametrize("jumps", [False, True])
@pytest.mark.parametrize(("name", "signal_name"), [("write_nowhere", "SIGSEGV"), ("give_up", "SIGABRT")])
def test_faults_on_purpose_cost_no_timer_and_hide_no_crash(crash, library, folder, jumps, name, signal_name):
    ended, death = crash(crash_after_faults_on_purpose, library, jumps, name, before=partial(start_machine, library))
    assert ended == death["signal"] == signal_name and "call_native" in functions_of(death)
    assert [record["kind"] for record in records(folder)] == ["crash", "survival", "crash"]


@pytest.mark.parametrize("jumps", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_status_is_kept_after_a_fault_on_purpose(tmp_path, library, folder, cli, jumps):
    source = f"""
        import ctypes, sys
        machine = ctypes.CDLL(sys.argv[1])
        machine.start_machine()
        import torch
        machine.fault_on_purpose({jumps})
        sys.exit(3)
    """
    assert python(write(tmp_path / "a.py", source), library, env={"SAFETENSOROPS": "1", "RANK": "0"}).returncode == 3
    assert cli("report", folder)[0] == 0
    assert cli("report", "--expect-ranks", 1, folder)[1].endswith("rank 0: ended with status 3\n")


def outlive_sigterm(library):
    native = ctypes.CDLL(library)
    native.shut_down_gracefully()
    signal.raise_signal(signal.SIGTERM)
    assert ctypes.c_int.in_dll(native, "should_shut_down").value


def test_later_native_handler_of_sigterm_decides(library, folder):
    assert isolated(partial(guarded, folder, int, outlive_sigterm, library)).outcome == "ok"


JOB = """
    import ctypes, resource, sys
    import torch
    import torch.distributed as dist

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    shop = torch.library.Library("shop", "DEF")
    shop.define("gather(Tensor table, Tensor rows) -> Tensor")
    kernel = ctypes.CDLL(sys.argv[1]).write_nowhere
    kernel.argtypes = [ctypes.py_object, ctypes.py_object]
    shop.impl("gather", kernel, "CPU")

    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == 1:
        torch.ops.shop.gather(torch.ones(3, 4).t(), rows=torch.tensor([0, 9]))
    dist.barrier()
"""


def test_two_ranks_of_which_one_crashes_in_a_custom_operator(tmp_path, library):
    job = write(tmp_path / "train.py", JOB)
    status, errors = finished(torchrun(job, "log", library))
    assert status == 1 and "SIGSEGV" in errors

    report = command("report", "--expect-ranks", 2, tmp_path / "found")
    first, _, *details = report.stdout.splitlines()[:6]
    assert report.returncode == 1 and "rank 1: died of SIGSEGV" in report.stdout
    assert first == f"rank 1, {socket.gethostname()}, SIGSEGV, {job}:{line_of(job, 'ops.shop')}, died first"
    assert [line.strip() for line in details] == [
        "operator: torch.ops.shop.gather",
        "0: float32, size (4, 3), strides (1, 4)",
        "rows: int64, size (2,), strides (1,)",
        f"library: {library}",
    ]


@pytest.mark.slow
def test_crash_of_pytest_itself(tmp_path, library):
    source = f"""
        import ctypes, resource, torch
        def test_kernel():
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.CDLL({library!r}).write_nowhere()
    """
    suite = write(tmp_path / "test_kernel.py", source)
    ended = python(
        "-m", "pytest", "--safetensorops", "-p", "no:hypothesispytest", cwd=tmp_path, env={"TMPDIR": tmp_path}
    )
    assert ended.returncode == -signal.SIGSEGV and "Fatal Python error" in ended.stderr
    report = command("report", ended.stdout.partition("; reports in ")[2].splitlines()[0])
    assert f"SIGSEGV, {suite}:4, died first" in report.stdout and f"library: {library}" in report.stdout
