/* The operator that was in progress at a crash, and the geometry of its operands. */
#include "crash.h"
#include "../core/layout.h"
#include "../core/progress.h"

enum { MOST_OPERANDS = 16, MOST_ARGUMENTS = 256, MOST_DIMS = 64, NAME_ROOM = 32 };

static char dtype_names[DTYPE_SLOTS][NAME_ROOM];

PyObject *crash_name_dtypes(PyObject *Py_UNUSED(module), PyObject *names)
{
    PyObject *index, *name;
    for (Py_ssize_t cursor = 0; PyDict_Next(names, &cursor, &index, &name);) {
        size_t slot = PyLong_AsSize_t(index);
        const char *text = PyErr_Occurred() ? NULL : PyUnicode_AsUTF8(name);
        if (text == NULL) {
            return NULL;
        }
        if (slot < DTYPE_SLOTS) {
            PyOS_snprintf(dtype_names[slot], NAME_ROOM, "%s", text);
        }
    }
    Py_RETURN_NONE;
}

#ifndef _WIN32

typedef struct {
    PyObject *value;
    PyObject *keyword; /* or NULL */
    Py_ssize_t position, index; /* the second is -1 unless it is an item of a list */
} Operand;

static int operand_count;

static void add_integers(const char *opening, const int64_t *values, int64_t count)
{
    text_add_item(opening);
    for (int64_t i = 0; i < count && i < MOST_DIMS; i++) {
        text_add_item("");
        text_add_integer(values[i], 1);
    }
    text_add("]");
}

static void add_name(const Operand *operand)
{
    text_add_item("\"argument\": \"");
    operand->keyword != NULL ? text_add_str(operand->keyword) : text_add_integer(operand->position, 1);
    if (operand->index >= 0) {
        text_add("[");
        text_add_integer(operand->index, 1);
        text_add("]");
    }
    text_add("\"");
}

static void add_if_tensor(const void *argument)
{
    const Operand *operand = argument;
    const TensorImpl *tensor = tensor_impl(operand->value);
    if (tensor == NULL || operand_count == MOST_OPERANDS) {
        return;
    }
    Shape shape = tensor_shape(tensor);
    uint16_t dtype = FIELD(uint16_t, tensor, layout.dtype);
    text_add_item("{");
    add_name(operand);
    if (dtype < DTYPE_SLOTS && dtype_names[dtype][0] != '\0') {
        text_add_field("dtype", dtype_names[dtype]);
    }
    add_integers("\"sizes\": [", shape.sizes, shape.ndim);
    if (tensor_storage(tensor) != NULL) {
        add_integers("\"strides\": [", shape.strides, shape.ndim);
    }
    text_add("}");
    operand_count++;
}

static void add_argument(const void *argument)
{
    Operand item = *(const Operand *)argument;
    PyObject *whole = item.value;
    if (!is_sequence(whole)) {
        add_if_tensor(argument);
        return;
    }
    for (item.index = 0; item.index < Py_MIN(PySequence_Fast_GET_SIZE(whole), MOST_ARGUMENTS); item.index++) {
        item.value = PySequence_Fast_GET_ITEM(whole, item.index);
        crash_attempt(add_if_tensor, &item);
    }
}

static void add_operands(const void *argument)
{
    const Call *call = argument;
    Operand operand = {.index = -1};
    operand_count = 0;
    text_add_item("\"operands\": [");
    for (; operand.position < Py_MIN(call_positional_count(call), MOST_ARGUMENTS); operand.position++) {
        operand.value = call_positional(call, operand.position);
        crash_attempt(add_argument, &operand);
    }
    Py_ssize_t cursor = 0;
    while (cursor < MOST_ARGUMENTS && call_next_keyword(call, &cursor, &operand.keyword, &operand.value)) {
        crash_attempt(add_argument, &operand);
    }
    text_add("]");
}

void crash_add_call(const void *progress)
{
    CallInProgress current = ((const Progress *)progress)->current; /* its thread may still be running */
    text_add_field("operation", current.site->name);
    crash_attempt(add_operands, current.call);
}

#endif
