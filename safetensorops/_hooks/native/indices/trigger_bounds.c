/* Triggers that compare the bounds of indices with the tensor that they index. */
#include "bounds.h"
#include "../triggers/loans.h"
#include "../triggers/trigger.h"

static bool has_bounds_test(const Trigger *Py_UNUSED(trigger), PyObject *item)
{
    const TensorImpl *tensor = tensor_impl(item);
    return tensor != NULL && may_have_bounds(tensor);
}

FOR_ANY_OPERAND(has_bounds, has_bounds_test)

static bool reach_beyond(Extremes bounds, int64_t size, bool wraps)
{
    return extremes_are_known(bounds) && (bounds.least < (wraps ? -size : 0) || bounds.greatest >= size);
}

/* The arguments of `second`: a tensor, an integer, or both. */
typedef struct {
    const TensorImpl *tensor;
    int64_t number;
    bool is_plain; /* false if only Python can tell the number */
} Limit;

static Limit find_limit(const Trigger *trigger, const Call *call)
{
    Limit limit = {NULL, trigger->low, true};
    Cursor cursor = {0, 0};
    for (PyObject *value; (value = call_next(call, &trigger->second, &cursor)) != NULL;) {
        if (is_plain_integer(value)) {
            limit.number = extremes_on_host(value).least;
        } else if (limit.tensor == NULL && tensor_impl(value) != NULL) {
            limit.tensor = tensor_impl(value);
        } else {
            limit.is_plain = false;
        }
    }
    return limit;
}

static Extremes noted_bounds(const Trigger *trigger, const Call *call)
{
    PyObject *index = call_first(call, &trigger->first);
    const StorageImpl *storage = index == NULL ? NULL : storage_behind(index);
    return storage == NULL || storage_is_on_host(storage) ? NO_EXTREMES : bounds_of(index);
}

/* A scalar counts as a vector of one. */
static int64_t size_along(const TensorImpl *tensor, int64_t dim)
{
    Shape shape = tensor_shape(tensor);
    dim += dim < 0 ? shape.ndim : 0;
    return dim >= 0 && dim < shape.ndim ? shape.sizes[dim] : 1;
}

static bool indices_beyond(const Trigger *trigger, const Call *call)
{
    Extremes bounds = noted_bounds(trigger, call);
    if (!extremes_are_known(bounds)) {
        return false;
    }
    Limit limit = find_limit(trigger, call);
    return limit.tensor == NULL || !limit.is_plain
           || reach_beyond(bounds, size_along(limit.tensor, limit.number), trigger->high);
}

static bool positions_beyond(const Trigger *trigger, const Call *call)
{
    Extremes bounds = noted_bounds(trigger, call);
    if (!extremes_are_known(bounds)) {
        return false;
    }
    Limit limit = find_limit(trigger, call);
    double count = limit.tensor != NULL ? element_count(tensor_shape(limit.tensor)) : (double)limit.number;
    return !limit.is_plain || reach_beyond(bounds, count < 0 || count > INT32_MAX ? INT64_MAX : (int64_t)count, trigger->high);
}

static bool labels_beyond(const Trigger *trigger, const Call *call)
{
    Extremes bounds = noted_bounds(trigger, call);
    if (!extremes_are_known(bounds)) {
        return false;
    }
    Limit limit = find_limit(trigger, call);
    if (limit.tensor == NULL || !limit.is_plain) {
        return true;
    }
    if (bounds.least == limit.number && bounds.greatest == limit.number) {
        return false;
    }
    bounds.least = bounds.least == limit.number ? bounds.next_least : bounds.least;
    bounds.greatest = bounds.greatest == limit.number ? bounds.next_greatest : bounds.greatest;
    return reach_beyond(bounds, size_along(limit.tensor, tensor_shape(limit.tensor).ndim > 1), false);
}

/* The dimensions of a mask, or 0 for any other subscript. */
static int64_t dims_masked(PyObject *item)
{
    const TensorImpl *tensor = tensor_impl(item);
    if (tensor != NULL) {
        return tensor_itemsize(tensor) == 1 ? tensor_shape(tensor).ndim : 0;
    }
    const Array *array = as_array(item);
    return array != NULL && array->ndim > 1 && !extremes_are_known(extremes_on_host(item)) ? array->ndim : 0;
}

static int64_t dims_taken(PyObject *item, bool is_brackets)
{
    if (item == Py_Ellipsis || PyBool_Check(item) || (item == Py_None && is_brackets)) {
        return 0;
    }
    const TensorImpl *tensor = tensor_impl(item);
    int64_t masked = dims_masked(item);
    return masked > 0 || (tensor != NULL && tensor_itemsize(tensor) == 1) ? masked : 1;
}

static bool subscripts_beyond(const Trigger *trigger, const Call *call)
{
    PyObject *index = call_first(call, &trigger->first), *indexed = call_first(call, &trigger->second);
    const TensorImpl *tensor = indexed == NULL ? NULL : tensor_impl(indexed);
    if (index == NULL || tensor == NULL) {
        return false;
    }
    bool is_brackets = trigger->low, is_several = is_brackets ? PyTuple_Check(index) : is_sequence(index);
    PyObject **items = is_several ? PySequence_Fast_ITEMS(index) : &index;
    Py_ssize_t count = is_several ? PySequence_Fast_GET_SIZE(index) : 1;
    int64_t dim = 0;
    for (Py_ssize_t i = 0; i < count; dim += dims_taken(items[i++], is_brackets)) {
        if (items[i] == Py_Ellipsis) {
            dim = tensor_shape(tensor).ndim;
            for (Py_ssize_t later = i + 1; later < count; later++) {
                dim -= dims_taken(items[later], is_brackets);
            }
        } else if (!PySlice_Check(items[i]) && !is_plain_integer(items[i]) && dims_masked(items[i]) == 0
                   && reach_beyond(bounds_of(items[i]), size_along(tensor, dim), true)) {
            return true;
        }
    }
    return false;
}

const TriggerKind bounds_triggers[] = {
    {"has_bounds", has_bounds, NO_SUBJECT, HAS_INTEGERS},
    {"indices_beyond", indices_beyond, SUBJECT_ADDRESSES, HAS_INTEGERS | HAS_DEVICE_MEMORY},
    {"positions_beyond", positions_beyond, SUBJECT_ADDRESSES, HAS_INTEGERS | HAS_DEVICE_MEMORY},
    {"labels_beyond", labels_beyond, SUBJECT_ADDRESSES, HAS_INTEGERS | HAS_DEVICE_MEMORY},
    {"subscripts_beyond", subscripts_beyond, NO_SUBJECT, IS_OBJECT},
    {NULL, NULL, NO_SUBJECT},
};
