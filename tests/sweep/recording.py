"""Recording the operator calls that correct programs make, forward and backward, into a file for each operator."""

import contextlib
import itertools
import pickle
import warnings
from collections import Counter, defaultdict

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.sweep.calls import Call, is_plain, map_tensors, tensors_in
from tests.sweep.extras import extra_programs, vision_programs
from tests.sweep.operators import BACKENDS, COMPOSITES, all_operators, by_name, kernels_of, load_libraries
from tests.sweep.samples import module_programs, operator_programs

LARGEST_TENSOR = 6000  # elements
CALLS_OF_A_FORM = 3
CALLS_OF_A_DTYPE = 40
SOURCES = {
    "extras": extra_programs,
    "modules": module_programs,
    "operators": operator_programs,
    "torchvision": vision_programs,
}


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self._counts, self._swept = defaultdict(list), Counter(), set(all_operators())

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.name(), kwargs or {}
        if name not in self._swept or not self._wants(name, [*args, *kwargs.values()]):
            return operator(*args, **kwargs)
        saved = map_tensors(_saved, by_name(operator, args, kwargs))
        self._look_inside(operator, args, kwargs)
        result = operator(*args, **kwargs)
        self.calls[name].append({key: None if isinstance(v, torch.Generator) else v for key, v in saved.items()})
        return result

    def _wants(self, name, values):
        tensors = list(tensors_in(values))
        if any(type(t) not in (torch.Tensor, torch.nn.Parameter) or t.numel() > LARGEST_TENSOR for t in tensors):
            return False
        kind = name, *((t.dtype, t.layout, t.is_nested) for t in tensors[:1])
        if self._counts[kind] >= CALLS_OF_A_DTYPE or self._counts[form := (name, form_of(values))] >= CALLS_OF_A_FORM:
            return False
        self._counts.update((kind, form))
        return True

    def _look_inside(self, operator, args, kwargs):
        """A mode does not see the calls that a composite makes, so run its kernel once more."""
        if not kernels_of(operator.name(), BACKENDS[:1]) and not operator._schema.is_mutable:
            for key in kernels_of(operator.name(), COMPOSITES[:2])[:1]:
                with contextlib.suppress(Exception), self:
                    operator._op_dk(getattr(torch._C.DispatchKey, key), *args, **kwargs)


def form_of(value):
    """What sends a call down one path or another."""
    if isinstance(value, torch.Tensor):
        is_contiguous = is_plain(value) and value.is_contiguous()
        return value.dtype, value.layout, value.dim(), value.numel() == 0, is_contiguous, value.requires_grad
    if isinstance(value, (list, tuple)):
        return tuple(map(form_of, value))
    if isinstance(value, dict):
        return form_of(list(value.values()))
    if type(value) is int:
        return min(max(value, -1), 2)
    return value if isinstance(value, (bool, str)) else type(value)


def _saved(tensor):
    if tensor.is_mkldnn:
        return Call("aten::to_mkldnn", {"self": tensor.detach().to_dense()})
    with torch.inference_mode(False):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def record(folder, source):
    warnings.simplefilter("ignore")
    load_libraries(source)
    torch.manual_seed(0)
    recorder = Recorder()
    for program in SOURCES[source]():
        # A few samples need an accelerator. In inference mode the recorder also sees composites whole.
        with contextlib.suppress(Exception), recorder:
            if roots := [t for t in tensors_in(program()) if t.requires_grad]:
                torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
        with contextlib.suppress(Exception), torch.inference_mode(), recorder:
            program()
    draft = folder / f"{source}.part"
    draft.mkdir(parents=True, exist_ok=True)
    for name, calls in recorder.calls.items():
        (draft / name).write_bytes(pickle.dumps(list(filter(None, map(_pickled, calls)))))
    draft.replace(folder / source)


def _pickled(arguments):
    with contextlib.suppress(TypeError, RuntimeError):  # such as a packed object
        return pickle.dumps((form_of(arguments), _size_of(arguments), pickle.dumps(arguments)))


def _size_of(arguments):
    return min((tensor.numel() for tensor in tensors_in(arguments)), default=1)


def recorded(folder, operator):
    """For each call its form, the size of its smallest tensor, and its pickled arguments."""
    paths = (folder / source / operator for source in SOURCES)
    calls = itertools.chain.from_iterable(pickle.loads(path.read_bytes()) for path in paths if path.exists())
    return list(map(pickle.loads, calls))
