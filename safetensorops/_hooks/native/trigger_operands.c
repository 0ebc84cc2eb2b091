/* Triggers that compare the shapes of operands, or scan small integer tensors on the host.
 * Each kind is described beside its constructor in _hooks/operands.py. */
#include "layout.h"
#include "trigger.h"

enum {
    UNKNOWN = -1,
    LONGEST_SCAN = 1 << 15, /* beyond this torch's own reductions, which use threads, are worth a call of Python */
};

/* Shapes. A comparison has two parts, of which it uses only the argument and the dimension. */

static bool read_shape(const Trigger *operand, const Call *call, Shape *shape)
{
    PyObject *value = call_argument(call, operand->argument), *const *items;
    const TensorImpl *tensor = value != NULL && spread(&value, &items) > 0 ? tensor_impl(items[0]) : NULL;
    if (tensor != NULL) {
        *shape = tensor_shape(tensor);
    }
    return tensor != NULL;
}

static int64_t size_along(const Trigger *operand, const Call *call)
{
    Shape shape;
    if (!read_shape(operand, call, &shape)) {
        return UNKNOWN;
    }
    int64_t dim = operand->low < 0 ? operand->low + shape.ndim : operand->low;
    return dim >= 0 && dim < shape.ndim ? shape.sizes[dim] : UNKNOWN;
}

static int64_t element_count(const Trigger *operand, const Call *call)
{
    Shape shape;
    if (!read_shape(operand, call, &shape)) {
        return UNKNOWN;
    }
    uint64_t count = 1;
    for (int64_t dim = 0; dim < shape.ndim; dim++) {
        count *= (uint64_t)shape.sizes[dim];
    }
    return (int64_t)count;
}

static const Trigger *operand_at(const Trigger *comparison, Py_ssize_t index)
{
    bool exists = index < PyTuple_GET_SIZE(comparison->subject);
    return exists ? (const Trigger *)PyTuple_GET_ITEM(comparison->subject, index) : comparison;
}

static bool sizes_differ(const Trigger *trigger, const Call *call)
{
    int64_t left = size_along(operand_at(trigger, 0), call);
    return left == UNKNOWN || left != size_along(operand_at(trigger, 1), call);
}

static bool count_differs(const Trigger *trigger, const Call *call)
{
    int64_t count = element_count(operand_at(trigger, 0), call);
    return count == UNKNOWN || count != size_along(operand_at(trigger, 1), call);
}

static bool size_at_most(const Trigger *trigger, const Call *call)
{
    int64_t size = size_along(trigger, call);
    return size != UNKNOWN && size <= trigger->high;
}

static bool is_empty(const Trigger *trigger, const Call *call)
{
    return element_count(trigger, call) == 0;
}

static bool more_dims(const Trigger *trigger, const Call *call)
{
    Shape shape;
    return read_shape(trigger, call, &shape) && shape.ndim > trigger->low;
}

/* Whether `value` is a tensor of exactly these sizes, of which the first `ndim` count. */
static bool has_sizes(PyObject *value, int64_t ndim, const int64_t *sizes)
{
    const TensorImpl *tensor = tensor_impl(value);
    if (tensor == NULL) {
        return false;
    }
    Shape shape = tensor_shape(tensor);
    return shape.ndim == ndim && memcmp(shape.sizes, sizes, (size_t)ndim * sizeof *sizes) == 0;
}

static bool odd_recurrence(const Trigger *trigger, const Call *call)
{
    enum { INPUT, STATES, PARAMS, HAS_BIASES, BIDIRECTIONAL = 7, BATCH_FIRST, ARGUMENTS };
    PyObject *const *args = call->items, *const *states, *const *params;
    if (call->count != ARGUMENTS || !PyBool_Check(args[HAS_BIASES]) || tensor_impl(args[INPUT]) == NULL) {
        return true;
    }
    Py_ssize_t state_count = spread(&args[STATES], &states), param_count = spread(&args[PARAMS], &params);
    if (state_count == 0 || tensor_impl(states[0]) == NULL) {
        return true;
    }
    Shape input = tensor_shape(tensor_impl(args[INPUT])), state = tensor_shape(tensor_impl(states[0]));
    if (input.ndim != 3 || state.ndim != 3 || state.sizes[1] != input.sizes[args[BATCH_FIRST] == Py_True ? 0 : 1]
        || !has_sizes(states[state_count - 1], 3, state.sizes) || state.sizes[2] > INT32_MAX) {
        return true;
    }
    int64_t hidden = state.sizes[2], directions = args[BIDIRECTIONAL] == Py_True ? 2 : 1;
    int64_t per_layer = args[HAS_BIASES] == Py_True ? 4 : 2; /* weight_ih, weight_hh, then the biases */
    for (Py_ssize_t i = 0; i < param_count; i++) {
        int64_t width = i < per_layer * directions ? input.sizes[2] : hidden * directions;
        int64_t sizes[] = {trigger->low * hidden, i % per_layer == 0 ? width : hidden};
        if (!has_sizes(params[i], i % per_layer < 2 ? 2 : 1, sizes)) {
            return true;
        }
    }
    return false;
}

/* Values. */

typedef struct {
    const char *data;
    int64_t count, itemsize;
    bool in_order; /* the tensor is a vector of exactly these elements */
} Integers;

static int64_t integer_at(const Integers *integers, int64_t index)
{
    switch (integers->itemsize) {
    case 1:
        return ((const int8_t *)integers->data)[index];
    case 2:
        return ((const int16_t *)integers->data)[index];
    case 4:
        return ((const int32_t *)integers->data)[index];
    default:
        return ((const int64_t *)integers->data)[index];
    }
}

/* The stretch of memory from a tensor's first element to its last, if it is short and can be read. */
static bool find_integers(const TensorImpl *tensor, Integers *integers)
{
    const StorageImpl *storage = tensor_storage(tensor);
    if (storage == NULL) {
        return false;
    }
    Shape shape = tensor_shape(tensor);
    int64_t itemsize = tensor_itemsize(tensor), offset = tensor_offset(tensor);
    double count = elements_reached(shape);
    if (count == 0) {
        *integers = (Integers){NULL, 0, itemsize, true};
        return true;
    }
    if (storage_data(storage) == NULL || count < 0 || count > LONGEST_SCAN || offset < 0
        || (double)offset + count > (double)(storage_nbytes(storage) / itemsize)) {
        return false;
    }
    const char *data = storage_data(storage) + offset * itemsize;
    *integers = (Integers){data, (int64_t)count, itemsize, shape.ndim == 1 && shape.strides[0] == 1};
    return (uintptr_t)data % (uintptr_t)itemsize == 0;
}

static const TensorImpl *host_integer_tensor(PyObject *value)
{
    const TensorImpl *tensor = value == NULL ? NULL : tensor_impl(value);
    if (tensor == NULL || !tensor_has_signed_integers(tensor)) {
        return NULL;
    }
    return tensor_storage(tensor) == NULL || storage_is_on_host(tensor_storage(tensor)) ? tensor : NULL;
}

static bool may_hold_outside(const TensorImpl *tensor, int64_t low, int64_t high)
{
    Integers integers;
    if (!find_integers(tensor, &integers)) {
        return true;
    }
    bool found = false;
    for (int64_t i = 0; i < integers.count; i++) {
        int64_t number = integer_at(&integers, i);
        found |= (number < low) | (number > high);
    }
    return found;
}

static bool holds_outside(const Trigger *trigger, const Call *call)
{
    PyObject *value = call_argument(call, trigger->argument);
    if (value == NULL || PyFloat_Check(value)) {
        return false;
    }
    if (PyLong_Check(value)) {
        int overflow;
        long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
        return overflow || number < trigger->low || number > trigger->high;
    }
    const TensorImpl *tensor = host_integer_tensor(value);
    if (tensor == NULL) {
        return tensor_impl(value) == NULL; /* perhaps a NumPy integer */
    }
    return may_hold_outside(tensor, trigger->low, trigger->high);
}

static bool holds_beyond(const Trigger *trigger, const Call *call)
{
    const TensorImpl *tensor = host_integer_tensor(call_argument(call, operand_at(trigger, 0)->argument));
    int64_t size = size_along(operand_at(trigger, 1), call);
    return tensor == NULL || size == UNKNOWN || may_hold_outside(tensor, 0, size - 1 + trigger->high);
}

static bool out_of_order(const Trigger *trigger, const Call *call)
{
    const TensorImpl *tensor = host_integer_tensor(call_argument(call, trigger->argument));
    Integers integers;
    if (tensor == NULL || !find_integers(tensor, &integers) || !integers.in_order) {
        return tensor != NULL;
    }
    bool rises = false, falls = false;
    for (int64_t i = 1; i < integers.count; i++) {
        int64_t before = integer_at(&integers, i - 1), after = integer_at(&integers, i);
        rises |= after > before;
        falls |= after < before;
    }
    return trigger->low > 0 ? falls : rises;
}

const TriggerKind operand_triggers[] = {
    {"size_at_most", size_at_most, NULL},
    {"sizes_differ", sizes_differ, &PyTuple_Type},
    {"count_differs", count_differs, &PyTuple_Type},
    {"is_empty", is_empty, NULL},
    {"more_dims", more_dims, NULL},
    {"odd_recurrence", odd_recurrence, NULL},
    {"holds_outside", holds_outside, NULL},
    {"holds_beyond", holds_beyond, &PyTuple_Type},
    {"out_of_order", out_of_order, NULL},
    {NULL, NULL, NULL},
};
