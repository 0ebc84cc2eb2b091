/* Triggers that compare operands' addresses with the spans of _memory/spans.py. */
#include "../core/address_map.h"
#include "loans.h"
#include "trigger.h"
#include "views.h"

/* How many items of a sorted list are less than `address`. An item is an integer, or a tuple that starts with one. */
static Py_ssize_t count_below(PyObject *list, uint64_t address)
{
    Py_ssize_t low = 0, high = PyList_GET_SIZE(list);
    while (low < high) {
        Py_ssize_t middle = low + (high - low) / 2;
        PyObject *item = PyList_GET_ITEM(list, middle);
        if (PyLong_AsUnsignedLongLongMask(PyTuple_Check(item) ? PyTuple_GET_ITEM(item, 0) : item) < address) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

/* The subject is a pair of lists: the spans in order of their starts, and their stops in order. */
static bool is_in_a_span(const Trigger *trigger, PyObject *item)
{
    const StorageImpl *storage = storage_behind(item);
    if (storage == NULL) {
        return false;
    }
    uint64_t start = (uintptr_t)storage_data(storage), length = (uint64_t)storage_nbytes(storage);
    const TensorImpl *tensor = tensor_impl(item);
    if (tensor != NULL && !trigger->low && tensor_itemsize(tensor) > 0) {
        View view = view_of(tensor);
        double reached = elements_reached(view.shape) * (double)view.itemsize;
        if (reached >= 0 && reached <= (double)length) {
            start = view.start;
            length = (uint64_t)reached;
        }
    }
    PyObject *spans = PyTuple_GET_ITEM(trigger->subject, 0), *stops = PyTuple_GET_ITEM(trigger->subject, 1);
    return length > 0 && count_below(spans, start + length) > count_below(stops, start + 1);
}

/* The subject is a pair: an AddressSet of the mmap objects that are known, and their type. */
static bool is_in_unknown_mmap(const Trigger *trigger, PyObject *object)
{
    PyObject *given = object;
    for (const Array *array; (array = as_array(object)) != NULL;) {
        if ((object = array->base) == NULL) {
            return false;
        }
    }
    if (PyObject_TypeCheck(object, (PyTypeObject *)PyTuple_GET_ITEM(trigger->subject, 1))) {
        return address_map_get(&((AddressSet *)PyTuple_GET_ITEM(trigger->subject, 0))->map, object) == NULL;
    }
    return PyMemoryView_Check(object) || (object != given && may_lead_to_an_owner(object));
}

FOR_ANY_OPERAND(in_spans, is_in_a_span)
FOR_ANY_OPERAND(in_unknown_mmap, is_in_unknown_mmap)

const TriggerKind span_triggers[] = {
    {"in_spans", in_spans, SUBJECT_ANY, IS_OBJECT},
    {"in_unknown_mmap", in_unknown_mmap, SUBJECT_ANY, HAS_RARE_MEMORY},
    {NULL, NULL, NO_SUBJECT},
};
