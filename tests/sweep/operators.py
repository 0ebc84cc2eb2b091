"""Which operators are swept, and what the dispatcher knows of them."""

import torch

NAMESPACES = ("aten", "quantized", "_quantized", "torchvision")
BACKENDS = ("CPU", "QuantizedCPU", "SparseCPU", "SparseCsrCPU", "MkldnnCPU", "NestedTensorCPU")
COMPOSITES = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
WRITES_FILES = ("aten::from_file", "aten::from_file.out")
ENUMERATIONS = ("ScalarType", "Layout", "MemoryFormat")


def load_libraries(pattern):
    if "torchvision" in pattern:
        import torchvision  # noqa: F401


def all_operators():
    """The name of each overload that can run on the CPU."""
    names = torch._C._dispatch_get_all_op_names()
    swept = (name for name in names if name.partition("::")[0] in NAMESPACES and name not in WRITES_FILES)
    return sorted(name for name in swept if kernels_of(name, BACKENDS + COMPOSITES))


def kernels_of(name, keys):
    return [key for key in keys if torch._C._dispatch_has_kernel_for_dispatch_key(name, key)]


def resolve(name):
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def type_of(parameter):
    """Such as "List[int]", without the "Optional" around it."""
    text = str(parameter.real_type)
    return text.removeprefix("Optional[")[:-1] if is_optional(parameter) else text


def is_optional(parameter):
    return str(parameter.real_type).startswith("Optional[")


def by_name(operator, args, kwargs):
    """The arguments under their names, with defaults. Those of enumerations would be bare integers, and stay out."""
    parameters = operator._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return {
        parameter.name: given.get(parameter.name, parameter.default_value)
        for parameter in parameters
        if parameter.name in given or (parameter.has_default_value() and type_of(parameter) not in ENUMERATIONS)
    }
