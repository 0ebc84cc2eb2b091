"""The host's cost on torch's CUDA backend: `./dev cuda --benchmark`.

It runs on the stand-in for the CUDA runtime, where kernels take no time. So these are the ratios of a job that is
bound by its launches, which is the worst case. The rows with a language model need transformers.
"""

import argparse
import itertools
import time
import warnings
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import nn

import safetensorops
from benchmarks.markdown import duration, ratio, table
from benchmarks.setups import DEFAULT, PLAIN, DispatchMode, FunctionMode, installed
from benchmarks.timing import median_ratio, median_time, sample_times
from safetensorops._guards.devices.order_tracking import LOGGED_ON_ONE_STREAM
from tests import standin
from tests.standin import runtime

SANITIZER = "CUDA sanitizer"


@contextmanager
def guarded(**options):
    with installed(**options):
        yield
    safetensorops.drain()  # or the hooks that release copies would stay for the next setup


def language_model_programs():
    from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=100, num_hidden_layers=2, **sizes)
    model = LlamaForCausalLM(config).cuda().half()
    optimizer, lengths = torch.optim.AdamW(model.parameters(), fused=True), itertools.cycle(range(8, 900, 16))
    token = torch.zeros(1, 1, dtype=torch.long).pin_memory()

    @torch.no_grad()
    def decode():
        cache = DynamicCache(config=config)
        model(torch.zeros(1, next(lengths), dtype=torch.long).cuda(), past_key_values=cache)
        for _ in range(8):
            model(token.cuda(non_blocking=True), past_key_values=cache).logits.argmax().item()

    def train():
        ids = torch.zeros(2, next(lengths), dtype=torch.long).pin_memory().cuda(non_blocking=True)
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"Decoding with a growing cache": (decode, 1), "A language model's step, varying lengths": (train, 3)}


def small_programs():
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).cuda()
    optimizer, batch, labels = (
        torch.optim.SGD(model.parameters(), 0.1),
        torch.randn(32, 64).pin_memory(),
        torch.randint(10, (32,)).pin_memory(),
    )

    def step():
        loss = F.cross_entropy(model(batch.cuda(non_blocking=True)), labels.cuda(non_blocking=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    def upload():
        batch.cuda(non_blocking=True), labels.cuda(non_blocking=True)
        torch.cuda.current_stream().synchronize()

    return {"A small step with two pinned uploads": (step, 20), "Two uploads and a wait": (upload, 100)}


def timer(program, repeats):
    def run():
        start = time.process_time()  # backward runs on another thread
        for _ in range(repeats):
            program()
        return (time.process_time() - start) / repeats

    return lambda: (run(), run())[1]  # the first warms what a change of setup has chilled


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="how long to measure")
    parser.add_argument(
        "--second-stream", action="store_true", help="switch to a side stream once, so that kernels are logged"
    )
    options = parser.parse_args()
    if not standin.IS_LOADED:
        parser.exit(2, "It runs on the stand-in for CUDA: ./dev cuda --benchmark\n")
    warnings.simplefilter("ignore")
    runtime.start(is_eager=True)
    programs = (language_model_programs() if find_spec("transformers") else {}) | small_programs()
    timers = {name: timer(*program) for name, program in programs.items()}
    with guarded():
        if options.second_stream:
            with torch.cuda.stream(torch.cuda.Stream()):
                pass
        operand = torch.ones(1).cuda()
        for _ in range(LOGGED_ON_ONE_STREAM):  # as any job's first moments do
            operand.clone()

    setups = {PLAIN: nullcontext, DEFAULT: guarded, "function mode": FunctionMode, "dispatch mode": DispatchMode}
    samples = sample_times(setups, timers, seconds=options.seconds, costly=("function mode", "dispatch mode"))
    # Torch's sanitizer cannot be switched off again, so it comes last, against the plain times from before.
    from torch.cuda import _sanitizer

    _sanitizer.enable_cuda_sanitizer()
    rows = []
    for name, times in samples.items():
        plain = median_time(times[PLAIN])
        ratios = [ratio(median_ratio(times[setup], times[PLAIN])) for setup in setups if setup != PLAIN]
        rows.append((name, duration(plain), *ratios, ratio(timers[name]() / plain)))
    print(table(("Program", "Plain torch", *(setup for setup in setups if setup != PLAIN), SANITIZER), rows))


if __name__ == "__main__":
    main()
