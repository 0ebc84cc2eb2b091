/* The arguments of one call, in whichever convention they arrived. All references are borrowed. */
#ifndef SAFETENSOROPS_CALL_H
#define SAFETENSOROPS_CALL_H

#include <Python.h>
#include <stdbool.h>

#if PY_VERSION_HEX < 0x030B0000
#define Py_ALWAYS_INLINE
#endif

typedef struct {
    PyObject *self;         /* NULL for a function */
    PyObject *const *items; /* the positional arguments after self */
    Py_ssize_t count;
    PyObject *tuple;   /* the same as a tuple, or NULL */
    PyObject *kwnames; /* names of the values that follow `items`, or NULL */
    PyObject *kwargs;  /* the keywords as a dict, or NULL; never both */
} Call;

/* Some of a call's arguments, wherever they may be found. Position 0 is self in a method. */
typedef struct {
    uint64_t positions; /* the last bit stands for all later positions too */
    PyObject *keywords; /* a tuple of interned names, or None for all */
} Selector;

typedef struct {
    Py_ssize_t position, keyword;
} Cursor;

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

static inline bool selects_keyword(const Selector *selector, PyObject *name)
{
    if (selector->keywords == Py_None) {
        return true;
    }
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(selector->keywords); i++) {
        PyObject *wanted = PyTuple_GET_ITEM(selector->keywords, i);
        if (name == wanted
            || (PyUnicode_Check(name) && !PyUnicode_CHECK_INTERNED(name) && PyUnicode_Compare(name, wanted) == 0)) {
            return true;
        }
    }
    return false;
}

/* The next selected argument that was given, or NULL. `cursor` starts as zeroes. Never raises. */
static inline PyObject *call_next(const Call *call, const Selector *selector, Cursor *cursor)
{
    for (Py_ssize_t count = call_positional_count(call); cursor->position < count;) {
        uint64_t rest = selector->positions >> Py_MIN(cursor->position, 63);
        if (rest == 0) {
            break;
        }
        cursor->position++;
        if (rest & 1) {
            return call_positional(call, cursor->position - 1);
        }
    }
    PyObject *name, *value;
    while (call_next_keyword(call, &cursor->keyword, &name, &value)) {
        if (selects_keyword(selector, name)) {
            return value;
        }
    }
    return NULL;
}

static inline PyObject *call_first(const Call *call, const Selector *selector)
{
    return call_next(call, selector, &(Cursor){0, 0});
}

/* For PyArg_ParseTuple's "O&": read (positions, keywords), and borrow the keywords. */
int selector_from_python(PyObject *description, void *selector);

/* New references: all positional arguments, self first; and the keywords. */
PyObject *call_pack_positionals(const Call *call);
PyObject *call_pack_keywords(const Call *call);

static inline bool is_sequence(PyObject *value)
{
    return PyType_HasFeature(Py_TYPE(value), Py_TPFLAGS_TUPLE_SUBCLASS | Py_TPFLAGS_LIST_SUBCLASS);
}

/* Data for a constructor, which may be long and is passed over. */
static inline bool holds_numbers(PyObject *sequence)
{
    PyObject *first = PyList_Check(sequence) && PyList_GET_SIZE(sequence) > 0 ? PyList_GET_ITEM(sequence, 0) : NULL;
    return first != NULL && (PyLong_Check(first) || PyFloat_CheckExact(first));
}

typedef bool (*ItemTest)(const void *context, PyObject *item);

/* Whether an item of a list, or of a list in it, passes a test. */
bool any_item(PyObject *sequence, ItemTest test, const void *context, int depth);

/* The same for the selected arguments, and for the items of those that are lists or tuples. */
static inline bool any_operand(const Call *call, const Selector *selector, ItemTest test, const void *context)
{
    Cursor cursor = {0, 0};
    for (PyObject *value; (value = call_next(call, selector, &cursor)) != NULL;) {
        if (is_sequence(value) ? any_item(value, test, context, 0) : test(context, value)) {
            return true;
        }
    }
    return false;
}

#endif
