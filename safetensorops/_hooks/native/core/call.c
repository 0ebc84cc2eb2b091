#include "call.h"

int selector_from_python(PyObject *description, void *address)
{
    Selector *selector = address;
    /* Notes are given their selectors at every call, and PyArg_ParseTuple would cost as much as all the rest. */
    if (!PyTuple_Check(description) || PyTuple_GET_SIZE(description) != 2 || !PyLong_Check(PyTuple_GET_ITEM(description, 0))) {
        PyErr_Format(PyExc_TypeError, "%R selects no arguments", description);
        return 0;
    }
    selector->positions = PyLong_AsUnsignedLongLongMask(PyTuple_GET_ITEM(description, 0));
    selector->keywords = PyTuple_GET_ITEM(description, 1);
    bool valid = selector->keywords == Py_None || PyTuple_Check(selector->keywords);
    for (Py_ssize_t i = 0; valid && selector->keywords != Py_None && i < PyTuple_GET_SIZE(selector->keywords); i++) {
        PyObject *name = PyTuple_GET_ITEM(selector->keywords, i);
        valid = PyUnicode_CheckExact(name) && PyUnicode_CHECK_INTERNED(name);
    }
    if (!valid) {
        PyErr_Format(PyExc_TypeError, "keywords are a tuple of interned names, not %R", selector->keywords);
    }
    return valid;
}

bool any_item(PyObject *sequence, ItemTest test, const void *context, int depth)
{
    if (holds_numbers(sequence)) {
        return false;
    }
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(sequence); i++) {
        PyObject *item = PySequence_Fast_GET_ITEM(sequence, i);
        if (is_sequence(item) ? depth == 0 && any_item(item, test, context, 1) : test(context, item)) {
            return true;
        }
    }
    return false;
}

PyObject *call_pack_positionals(const Call *call)
{
    Py_ssize_t count = call_positional_count(call);
    PyObject *tuple = PyTuple_New(count);
    for (Py_ssize_t i = 0; tuple != NULL && i < count; i++) {
        PyTuple_SET_ITEM(tuple, i, Py_NewRef(call_positional(call, i)));
    }
    return tuple;
}

PyObject *call_pack_keywords(const Call *call)
{
    if (call->kwargs != NULL) {
        return Py_NewRef(call->kwargs);
    }
    PyObject *dict = PyDict_New(), *name, *value;
    for (Py_ssize_t cursor = 0; dict != NULL && call_next_keyword(call, &cursor, &name, &value);) {
        if (PyDict_SetItem(dict, name, value) < 0) {
            Py_CLEAR(dict);
        }
    }
    return dict;
}
