/* Triggers that scan small tensors of integers on the host. */
#include "../core/layout.h"
#include "trigger.h"

enum { LONGEST_SCAN = 1 << 15 }; /* beyond this torch's own reductions, which use threads, are worth a call of Python */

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
    /* Memory without an allocator may have been unmapped, which only Python can find out. */
    if (!storage_has_allocator(storage) || storage_data(storage) == NULL || count < 0 || count > LONGEST_SCAN
        || offset < 0 || bytes_to_spare(tensor) < 0) {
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
    PyObject *value = call_first(call, &trigger->first);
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

/* Whether `first` may be anything but indices into `count` dimensions of `second`, flattened and `extra` longer. */
static bool may_hold_beyond(const Trigger *trigger, const Call *call, int64_t dim, int64_t count, int64_t extra)
{
    const TensorImpl *tensor = host_integer_tensor(call_first(call, &trigger->first));
    PyObject *indexed = call_first(call, &trigger->second);
    if (tensor == NULL || indexed == NULL || tensor_impl(indexed) == NULL) {
        return true;
    }
    Shape shape = tensor_shape(tensor_impl(indexed));
    dim += dim < 0 ? shape.ndim : 0;
    if (dim < 0 || dim + count > shape.ndim) {
        return true;
    }
    double size = element_count((Shape){count, shape.sizes + dim, shape.strides + dim});
    return size < 0 || size >= 0x1p53 || may_hold_outside(tensor, 0, (int64_t)size - 1 + extra);
}

static bool holds_beyond(const Trigger *trigger, const Call *call)
{
    return may_hold_beyond(trigger, call, trigger->low, 1, trigger->high);
}

static bool holds_beyond_plane(const Trigger *trigger, const Call *call)
{
    return may_hold_beyond(trigger, call, -trigger->low, trigger->low, 0);
}

static bool out_of_order(const Trigger *trigger, const Call *call)
{
    const TensorImpl *tensor = host_integer_tensor(call_first(call, &trigger->first));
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

const TriggerKind value_triggers[] = {
    {"holds_outside", holds_outside, NO_SUBJECT},
    {"holds_beyond", holds_beyond, NO_SUBJECT},
    {"holds_beyond_plane", holds_beyond_plane, NO_SUBJECT},
    {"out_of_order", out_of_order, NO_SUBJECT},
    {NULL, NULL, NO_SUBJECT},
};
