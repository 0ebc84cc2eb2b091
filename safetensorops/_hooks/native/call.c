#include "call.h"

PyObject *call_keyword(const Call *call, PyObject *name)
{
    PyObject *given, *value;
    for (Py_ssize_t cursor = 0; call_next_keyword(call, &cursor, &given, &value);) {
        if (given == name
            || (PyUnicode_Check(given) && PyUnicode_GET_LENGTH(given) == PyUnicode_GET_LENGTH(name)
                && PyUnicode_Compare(given, name) == 0)) {
            return value;
        }
    }
    return NULL;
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
