"""Two gloo ranks, which meet through a file and talk over loopback."""

import os
import pickle
import signal
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


def on_two_ranks(program):
    """What `program(rank)` returns on each. This process is rank 1, and rank 0 inherits its guards."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer")

        def run(rank):
            dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=30), 2, rank)
            result = program(rank)
            dist.barrier()
            return result

        if (peer := os.fork()) == 0:
            try:
                answer.write_bytes(pickle.dumps(run(0)))
                os._exit(0)
            except BaseException:
                answer.write_text(traceback.format_exc())
            finally:
                os._exit(1)
        try:
            own = run(1)
        except BaseException as error:
            os.kill(peer, signal.SIGKILL)
            os.waitpid(peer, 0)
            if answer.exists():
                raise AssertionError(f"rank 0 failed: {answer.read_text(errors='replace')}") from error
            raise
        assert os.waitpid(peer, 0)[1] == 0, "rank 0 failed"
        return pickle.loads(answer.read_bytes()), own
