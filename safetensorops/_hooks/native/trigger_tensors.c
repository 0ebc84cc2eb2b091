/* Triggers that look at tensors and their storages. */
#include "address_map.h"
#include "layout.h"
#include "trigger.h"

typedef bool (*ItemTest)(const Trigger *, PyObject *);

static inline bool any_item(const Trigger *trigger, PyObject *value, ItemTest test)
{
    PyObject *const *items;
    Py_ssize_t count = spread(&value, &items);
    if (count > 0 && PyList_Check(value) && (PyFloat_Check(items[0]) || PyLong_Check(items[0]))) {
        return false; /* data for a constructor, which can be long */
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        if (test(trigger, items[i])) {
            return true;
        }
    }
    return false;
}

/* Test the trigger's argument, or every argument if it names none. Sequences are looked into. */
static inline bool any_operand(const Trigger *trigger, const Call *call, ItemTest test)
{
    PyObject *name, *value;
    if (trigger->argument.position >= 0 || trigger->argument.name != Py_None) {
        value = call_argument(call, trigger->argument);
        return value != NULL && any_item(trigger, value, test);
    }
    for (Py_ssize_t i = 0; i < call_positional_count(call); i++) {
        if (any_item(trigger, call_positional(call, i), test)) {
            return true;
        }
    }
    for (Py_ssize_t cursor = 0; call_next_keyword(call, &cursor, &name, &value);) {
        if (any_item(trigger, value, test)) {
            return true;
        }
    }
    return false;
}

static bool nonempty(const Trigger *trigger, const Call *Py_UNUSED(call))
{
    return ((AddressSet *)trigger->subject)->map.count > 0;
}

static bool is_watched(const Trigger *trigger, PyObject *item)
{
    const StorageImpl *storage = storage_behind(item);
    return storage != NULL && address_map_get(&((AddressSet *)trigger->subject)->map, storage) != NULL;
}

static bool watched(const Trigger *trigger, const Call *call)
{
    return nonempty(trigger, call) && any_operand(trigger, call, is_watched);
}

static bool unwatched(const Trigger *trigger, const Call *call)
{
    return !watched(trigger, call);
}

static bool is_foreign(const Trigger *Py_UNUSED(trigger), PyObject *item)
{
    const StorageImpl *storage = storage_behind(item);
    return storage != NULL && !storage_has_allocator(storage);
}

static bool foreign(const Trigger *trigger, const Call *call)
{
    return any_operand(trigger, call, is_foreign);
}

static bool is_on_device(const Trigger *Py_UNUSED(trigger), PyObject *item)
{
    const StorageImpl *storage = storage_behind(item);
    return storage != NULL && !storage_is_on_host(storage);
}

static bool on_device(const Trigger *trigger, const Call *call)
{
    return any_operand(trigger, call, is_on_device);
}

static bool on_host(const Trigger *trigger, const Call *call)
{
    return !on_device(trigger, call);
}

static bool is_unstrided(const Trigger *Py_UNUSED(trigger), PyObject *item)
{
    const TensorImpl *tensor = tensor_impl(item);
    return tensor != NULL && tensor_storage(tensor) == NULL;
}

static bool unstrided(const Trigger *trigger, const Call *call)
{
    return any_operand(trigger, call, is_unstrided);
}

static bool read_only(const Trigger *trigger, const Call *call)
{
    PyObject *value = call_argument(call, trigger->argument);
    Py_buffer view;
    if (value == NULL || !PyObject_CheckBuffer(value)) {
        return false;
    }
    if (PyObject_GetBuffer(value, &view, PyBUF_STRIDES) < 0) {
        PyErr_Clear();
        return true;
    }
    bool is_read_only = view.readonly;
    PyBuffer_Release(&view);
    return is_read_only;
}

static bool is_held(const Trigger *trigger, PyObject *item)
{
    const TensorImpl *tensor = tensor_impl(item);
    return tensor != NULL && tensor_use_count(tensor) > trigger->low;
}

static bool held(const Trigger *trigger, const Call *call)
{
    return any_operand(trigger, call, is_held);
}

static bool same_geometry(PyObject *left, PyObject *right, bool with_strides)
{
    const TensorImpl *a = tensor_impl(left), *b = tensor_impl(right);
    if (a == NULL || b == NULL) {
        return false;
    }
    Shape x = tensor_shape(a), y = tensor_shape(b);
    bool same = x.ndim == y.ndim;
    double numel = 1;
    for (int64_t dim = 0; same && dim < x.ndim; dim++) {
        same = x.sizes[dim] == y.sizes[dim]
               && (!with_strides || x.sizes[dim] == 1 || x.strides[dim] == y.strides[dim]);
        numel *= (double)x.sizes[dim];
    }
    return same && (!with_strides || elements_reached(x) == numel);
}

/* Compare the trigger's argument with the first, item by item. An empty sequence matches anything. */
static bool unlike_first(const Trigger *trigger, const Call *call, bool with_strides)
{
    PyObject *value = call_argument(call, trigger->argument), *const *firsts, *const *items;
    if (value == NULL || call_positional_count(call) == 0) {
        return value != NULL;
    }
    PyObject *first = call_positional(call, 0);
    Py_ssize_t count = spread(&value, &items);
    bool same = spread(&first, &firsts) == count || count == 0;
    for (Py_ssize_t i = 0; same && i < count; i++) {
        same = same_geometry(firsts[i], items[i], with_strides);
    }
    return !same;
}

static bool other_shape(const Trigger *trigger, const Call *call)
{
    return unlike_first(trigger, call, false);
}

static bool other_layout(const Trigger *trigger, const Call *call)
{
    return unlike_first(trigger, call, true);
}

/* The product of plain sizes, in which 0 counts as 1 because strides do so; -1 if they are not plain. */
static double elements_asked(const Call *call)
{
    PyObject *const *sizes = call->items;
    Py_ssize_t count = call->count == 1 ? spread(call->items, &sizes) : call->count;
    double product = 1;
    for (Py_ssize_t i = 0; i < count; i++) {
        int overflow;
        long long size = PyLong_CheckExact(sizes[i]) ? PyLong_AsLongLongAndOverflow(sizes[i], &overflow) : -1;
        if (size < 0) {
            return -1;
        }
        product *= (double)Py_MAX(size, 1);
    }
    return product;
}

/* For a tensor that has a storage and a known item size. */
static double elements_available(const TensorImpl *tensor)
{
    return (double)(storage_nbytes(tensor_storage(tensor)) / tensor_itemsize(tensor)) - (double)tensor_offset(tensor);
}

static bool outgrows_storage(const Trigger *Py_UNUSED(trigger), const Call *call)
{
    const TensorImpl *tensor = call->self == NULL ? NULL : tensor_impl(call->self);
    if (tensor == NULL || tensor_storage(tensor) == NULL || tensor_itemsize(tensor) == 0
        || call_has_keywords(call)) {
        return true;
    }
    double room = elements_available(tensor), asked = elements_asked(call);
    /* A resize to the present shape keeps the present strides. */
    return asked < 0 || asked > room || elements_reached(tensor_shape(tensor)) > room;
}

static bool reaches_beyond_storage(const Trigger *Py_UNUSED(trigger), PyObject *item)
{
    const TensorImpl *tensor = tensor_impl(item);
    if (tensor == NULL || tensor_storage(tensor) == NULL) {
        return false;
    }
    double reached = elements_reached(tensor_shape(tensor));
    return reached > 0 && (tensor_itemsize(tensor) == 0 || reached > elements_available(tensor));
}

static bool overruns(const Trigger *trigger, const Call *call)
{
    return any_operand(trigger, call, reaches_beyond_storage);
}

static bool shrinks_storage(const Trigger *Py_UNUSED(trigger), const Call *call)
{
    const StorageImpl *storage = call->self == NULL ? NULL : storage_behind(call->self);
    if (storage == NULL || call->count != 1 || !PyLong_CheckExact(call->items[0])) {
        return true;
    }
    int overflow;
    return PyLong_AsLongLongAndOverflow(call->items[0], &overflow) < storage_nbytes(storage);
}

const TriggerKind tensor_triggers[] = {
    {"nonempty", nonempty, &AddressSetType},
    {"watched", watched, &AddressSetType},
    {"unwatched", unwatched, &AddressSetType},
    {"foreign", foreign, NULL},
    {"on_device", on_device, NULL},
    {"on_host", on_host, NULL},
    {"unstrided", unstrided, NULL},
    {"read_only", read_only, NULL},
    {"held", held, NULL},
    {"other_shape", other_shape, NULL},
    {"other_layout", other_layout, NULL},
    {"outgrows_storage", outgrows_storage, NULL},
    {"overruns", overruns, NULL},
    {"shrinks_storage", shrinks_storage, NULL},
    {NULL, NULL, NULL},
};
