"""Stands where torch.compile does between two graphs, to see which frames of ours it would be handed."""

import os
from contextlib import contextmanager
from types import SimpleNamespace

import torch

import safetensorops

OUR_FILES = os.path.dirname(safetensorops.__file__) + os.sep
COMPLAINT = "frames of ours were handed to the compiler"


@contextmanager
def no_frame_of_ours_compiled():
    """It compiles nothing, and so need not import the compiler."""
    eval_frame, handed = torch._C._dynamo.eval_frame, []
    strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT)

    def convert_frame(frame, *_):
        if frame.f_code.co_filename.startswith(OUR_FILES):
            handed.append(f"{frame.f_code.co_name} in {frame.f_code.co_filename}")
        return SimpleNamespace(frame_exec_strategy=strategy, apply_to_code=True, guarded_code=None)

    former = eval_frame.set_eval_frame(convert_frame)
    try:
        yield
    finally:
        eval_frame.set_eval_frame(former)
        assert not handed, f"{COMPLAINT}: {handed}"
