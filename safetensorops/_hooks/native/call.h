/* The arguments of one call, in whichever convention they arrived. All references are borrowed. */
#ifndef SAFETENSOROPS_CALL_H
#define SAFETENSOROPS_CALL_H

#include <Python.h>
#include <stdbool.h>

typedef struct {
    PyObject *self;         /* NULL for a function */
    PyObject *const *items; /* the positional arguments after self */
    Py_ssize_t count;
    PyObject *tuple;   /* the same as a tuple, or NULL */
    PyObject *kwnames; /* names of the values that follow `items`, or NULL */
    PyObject *kwargs;  /* the keywords as a dict, or NULL; never both */
} Call;

/* Where an argument may be found. Position 0 is self in a method; -1 means "by name only". */
typedef struct {
    Py_ssize_t position;
    PyObject *name; /* a str, or None */
} Argument;

static inline Call call_from_tuple(PyObject *self, PyObject *tuple, PyObject *kwargs)
{
    return (Call){self, ((PyTupleObject *)tuple)->ob_item, PyTuple_GET_SIZE(tuple), tuple, NULL, kwargs};
}

static inline Py_ssize_t call_positional_count(const Call *call)
{
    return call->count + (call->self != NULL);
}

static inline PyObject *call_positional(const Call *call, Py_ssize_t position)
{
    if (call->self == NULL) {
        return call->items[position];
    }
    return position == 0 ? call->self : call->items[position - 1];
}

static inline bool call_has_keywords(const Call *call)
{
    return call->kwnames != NULL || (call->kwargs != NULL && PyDict_GET_SIZE(call->kwargs) > 0);
}

/* Step through the keywords as PyDict_Next does; `cursor` starts at 0. */
static inline bool call_next_keyword(const Call *call, Py_ssize_t *cursor, PyObject **name, PyObject **value)
{
    if (call->kwargs != NULL) {
        return PyDict_Next(call->kwargs, cursor, name, value);
    }
    if (call->kwnames == NULL || *cursor >= PyTuple_GET_SIZE(call->kwnames)) {
        return false;
    }
    *name = PyTuple_GET_ITEM(call->kwnames, *cursor);
    *value = call->items[call->count + (*cursor)++];
    return true;
}

PyObject *call_keyword(const Call *call, PyObject *name);

/* The argument's value, or NULL if it was not given. Never raises. */
static inline PyObject *call_argument(const Call *call, Argument argument)
{
    if (argument.position >= 0 && argument.position < call_positional_count(call)) {
        return call_positional(call, argument.position);
    }
    return argument.name != Py_None && call_has_keywords(call) ? call_keyword(call, argument.name) : NULL;
}

/* New references: all positional arguments, self first; and the keywords. */
PyObject *call_pack_positionals(const Call *call);
PyObject *call_pack_keywords(const Call *call);

/* The items of a list or tuple, or else the value alone. */
static inline Py_ssize_t spread(PyObject *const *value, PyObject *const **items)
{
    if (PyTuple_Check(*value) || PyList_Check(*value)) {
        *items = PySequence_Fast_ITEMS(*value);
        return PySequence_Fast_GET_SIZE(*value);
    }
    *items = value;
    return 1;
}

#endif
