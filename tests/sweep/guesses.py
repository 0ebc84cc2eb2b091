"""Arguments made from a schema alone. Most agree on one rank, size and dtype, to get past the checks."""

import math
import re

import torch

from tests.sweep.calls import Call
from tests.sweep.operators import BACKENDS, ENUMERATIONS, is_optional, kernels_of, resolve, type_of

INDICES = re.compile("ind(ex|ices)|offset(s|2bag)|lengths|sizes?$|target$|pivots|zero_point|_on$|repeats|bag_size")
WORDS = {
    "reduce": ("sum", "mean", "amax", "max", "add"),
    "approximate": ("none", "tanh"),
    "mode": ("constant", "reflect", "circular", "reduced"),
    "padding": ("same", "valid"),
    "rounding_mode": ("trunc", "floor"),
}
DTYPES = (*[torch.float32] * 8, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.complex64)
WILD_INTEGERS = (-1, 0, 1, 2, 3, 7, 64, -5, 1 << 40, -(1 << 40))


class Guesser:
    def __init__(self, operator, generator):
        self.operator, self.random = operator, generator
        self.backend = generator.choice(kernels_of(operator, BACKENDS) or BACKENDS[:1])
        if operator.startswith(("quantized", "aten::quantized")) and not kernels_of(operator, BACKENDS):
            self.backend = "QuantizedCPU"
        spatial = re.search(r"([123])d", operator)
        self.rank = int(spatial[1]) + generator.choice((1, 2, 2, 2)) if spatial else generator.choice((1, 2, 2, 3, 4))
        self.size, self.dtype = generator.choice((1, 2, 2, 3, 4, 8)), generator.choice(DTYPES)
        self.disorder = generator.choice((0, 0.1, 0.25, 0.5))

    def call(self):
        arguments = {}
        for parameter in resolve(self.operator)._schema.arguments:
            if not parameter.has_default_value() or (self._chance(0.3) and type_of(parameter) not in ENUMERATIONS):
                is_left_out = is_optional(parameter) and self._chance(0.5)
                arguments[parameter.name] = None if is_left_out else self.value(parameter)
        return Call(self.operator, arguments)

    def value(self, parameter):
        kind, name = type_of(parameter), parameter.name
        if parameter.is_out and kind == "Tensor" and not self._strays():
            return self._converted(torch.empty(0, dtype=self._dtype_of(name)))
        if not kind.startswith("List["):
            return self._single(kind, name)
        count = parameter.N or (self.rank if re.search("size|shape", name) else self.random.choice((1, 2)))
        if re.search("stride|padding|dilation", name) and not parameter.N:
            count = max(self.rank - 2, 1)
        if self._strays() and "bool" not in kind:
            count = self.random.randrange(5)
        return [self._single(re.sub(r"List\[|Optional\[|\]", "", kind), name) for _ in range(count)]

    def _chance(self, probability):
        return self.random.random() < probability

    def _strays(self):
        return self._chance(self.disorder)

    def _single(self, kind, name):
        if kind == "Tensor":
            return self._tensor(name)
        if kind == "int":
            return self._integer(name)
        if kind.endswith("PackedParamsBase"):
            return self._packed(kind)
        choices = {
            "bool": (False, True),
            "float": (0.1, 0.5, 1.0),
            "number": (1, 2, 0.5),
            "str": WORDS.get(name, ("none",)),
            "ScalarType": (torch.quint8 if "quantize" in self.operator else self.dtype,),
            "Layout": (torch.strided, torch.sparse_coo, torch.sparse_csr),
            "MemoryFormat": (torch.contiguous_format, torch.channels_last),
            "Device": (torch.device("cpu"),),
        }
        return self.random.choice(choices.get(kind, (None,)))

    def _integer(self, name):
        if self._strays():
            return self.random.choice(WILD_INTEGERS)
        if re.search("dim|axis|pad|offset|mode|reduction|min", name):
            return self.random.choice((0, 0, 1))
        if re.search("stride|dilation|kernel|groups|step|layers", name):
            return 1
        return self.size if re.search("size|shape|num|max", name) else self.random.choice((1, self.size))

    def _dtype_of(self, name):
        if self._chance(self.disorder / 4):
            return self.random.choice((*DTYPES, torch.int32, torch.int8, torch.bool))
        if INDICES.search(name):
            return torch.int32 if "pivots" in name else torch.int64
        return torch.bool if re.search("mask$|condition", name) else self.dtype

    def _tensor(self, name):
        is_vector = re.search("bias|mean|var|scale|zero_point|offsets|lengths|^b_", name) and self._chance(0.8)
        rank = self.random.randrange(6) if self._strays() else 1 if is_vector else self.rank
        shape = [min(self.size, 4) if rank > 3 else self.size] * rank
        if rank and self._strays():
            shape[self.random.randrange(rank)] = self.random.choice((0, 1, 2, 5, 33))
        dtype, values = self._dtype_of(name), torch.arange(math.prod(shape)).view(shape)
        if dtype.is_floating_point or dtype.is_complex:
            dense = (values % 7 / 8 + 0.125).to(dtype)
            return dense if is_vector else self._converted(dense)
        return (values % self.size + (self.random.choice(WILD_INTEGERS) if self._strays() else 0)).to(dtype)

    def _converted(self, tensor):
        if self.backend == "CPU" or tensor.dtype is not torch.float32 or self._chance(0.2):
            return tensor
        if self.backend == "QuantizedCPU":
            return torch.quantize_per_tensor(tensor, 0.1, 0, torch.qint8 if "pack" in self.operator else torch.quint8)
        if self.backend == "MkldnnCPU":
            return Call("aten::to_mkldnn", {"self": tensor})
        if self.backend == "NestedTensorCPU":
            return torch.nested.nested_tensor(list(tensor)) if tensor.dim() > 1 and tensor.numel() else tensor
        return tensor.to_sparse_csr() if self.backend == "SparseCsrCPU" and tensor.dim() == 2 else tensor.to_sparse()

    def _packed(self, kind):
        if "Embedding" in kind:
            weight = torch.quantize_per_channel(torch.ones(8, 4), torch.ones(8), torch.zeros(8), 0, torch.quint8)
            return Call("quantized::embedding_bag_prepack", {"weight": weight})
        dims = 0 if "Linear" in kind else 3 if "3d" in kind else 1 if "1d" in self.operator else 2
        dense = torch.ones(self.size, self.size, *[1] * dims)
        weight = torch.quantize_per_tensor(dense, 0.1, 0, torch.qint8)
        if not dims:
            is_half = "fp16" in self.operator
            return Call(f"quantized::linear_prepack{'_fp16' * is_half}", {"W": dense if is_half else weight, "B": None})
        arguments = {"weight": weight, "bias": None, "stride": [1] * dims, "padding": [0] * dims}
        arguments |= {"dilation": [1] * dims, "groups": 1}
        if "transpose" in self.operator:
            return Call(f"quantized::conv_transpose{dims}d_prepack", arguments | {"output_padding": [0] * dims})
        return Call(f"quantized::conv{dims}d_prepack", arguments)
