/* Triggers that look at plain Python arguments. */
#include "trigger.h"

static bool true_flag(const Trigger *Py_UNUSED(trigger), const Call *call)
{
    for (Py_ssize_t i = 0; i < call->count; i++) {
        if (call->items[i] == Py_True) {
            return true;
        }
    }
    PyObject *name, *value;
    for (Py_ssize_t cursor = 0; call_next_keyword(call, &cursor, &name, &value);) {
        if (value == Py_True) {
            return true;
        }
    }
    return false;
}

static bool given(const Trigger *trigger, const Call *call)
{
    PyObject *value = call_argument(call, trigger->argument);
    return value != NULL && value != Py_None;
}

static bool absent(const Trigger *trigger, const Call *call)
{
    return !given(trigger, call);
}

static bool is_false(const Trigger *trigger, const Call *call)
{
    return call_argument(call, trigger->argument) == Py_False;
}

static bool is_text(const Trigger *trigger, const Call *call)
{
    PyObject *value = call_argument(call, trigger->argument);
    return value != NULL && PyUnicode_Check(value) && PyUnicode_Compare(value, trigger->subject) == 0;
}

static bool one_tuple(const Trigger *trigger, const Call *call)
{
    PyObject *value = call_argument(call, trigger->argument);
    return value != NULL && (PyTuple_Check(value) || PyList_Check(value)) && PySequence_Fast_GET_SIZE(value) == 1;
}

static bool is_buffer(const Trigger *trigger, const Call *call)
{
    PyObject *value = call_argument(call, trigger->argument);
    return value != NULL && PyObject_CheckBuffer(value);
}

static bool outside(const Trigger *trigger, const Call *call)
{
    PyObject *value = call_argument(call, trigger->argument), *const *items;
    if (value == NULL || value == Py_None) {
        return false;
    }
    for (Py_ssize_t i = 0, count = spread(&value, &items); i < count; i++) {
        if (!PyLong_CheckExact(items[i])) {
            return true;
        }
        int overflow;
        long long number = PyLong_AsLongLongAndOverflow(items[i], &overflow);
        if (overflow || number < trigger->low || number > trigger->high) {
            return true;
        }
    }
    return false;
}

const TriggerKind argument_triggers[] = {
    {"true_flag", true_flag, NULL},
    {"given", given, NULL},
    {"absent", absent, NULL},
    {"is_false", is_false, NULL},
    {"is_text", is_text, &PyUnicode_Type},
    {"one_tuple", one_tuple, NULL},
    {"is_buffer", is_buffer, NULL},
    {"outside", outside, NULL},
    {NULL, NULL, NULL},
};
