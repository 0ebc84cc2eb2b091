"""The rules under which contracts are enforced. Each is one kind of assumption, whichever operator makes it."""

from safetensorops._checking.rule import Rule

OPERAND_SHAPES = Rule(
    "operand-shapes",
    summary="The tensors of a backward or low-level operator do not fit one another.",
    explanation="Such operators expect to be called by torch itself, with a gradient in the shape of the forward "
    "result and with what forward saved. They take the sizes from one tensor, and read and write all the others by "
    "those.",
    remedy="pass the tensors of the matching forward call, and a gradient in the shape of its result",
)

ARGUMENT_RANGE = Rule(
    "argument-range",
    summary="A dimension, count or list lies outside the range that a kernel takes for granted.",
    explanation="The kernel uses the dimension as an index into the sizes, divides by the count, or reads entries "
    "that the list does not have.",
    remedy="correct the argument; low-level operators count dimensions from 0, and take no negative ones",
)

INDEX_RANGE = Rule(
    "index-range",
    summary="A backward or low-level operator is given indices that point outside what they index.",
    explanation="Forward checks its indices, or makes them itself. The operators behind it trust that, and use each "
    "index as an address.",
    remedy="pass the indices of the matching forward call",
)

OPERAND_STRIDES = Rule(
    "operand-strides",
    summary="A kernel that ignores strides is given a sliced, transposed or expanded tensor.",
    explanation="It reads the elements that lie next to each other in memory, which gives wrong numbers or runs past "
    "the storage. The guard passes a contiguous copy, and refuses only a tensor that the kernel is to write.",
    remedy="call contiguous() on the tensor",
)

VIEW_BOUNDS = Rule(
    "view-bounds",
    summary="A view would reach outside its storage.",
    explanation="_reshape_alias takes any sizes and strides, and the check in as_strided_ wraps round for huge ones. "
    "Every later use of the view touches memory that belongs to something else.",
    remedy="keep the sizes and strides within the storage, or use reshape()",
)

UNSAFE_OPERATORS = Rule(
    "unsafe-operators",
    summary="An operator whose name starts with _unsafe is given more indices than its input has dimensions.",
    explanation="These operators are meant for compilers and check nothing by design, so this is a strict rule. "
    "They read a size for each index tensor.",
    remedy="give at most one index for each dimension",
    strict=True,
)
