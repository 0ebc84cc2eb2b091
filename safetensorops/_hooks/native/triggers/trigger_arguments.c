/* Triggers that look at plain Python arguments. */
#include "trigger.h"

#define FOR_ANY_ARGUMENT(name, condition) \
    static bool name(const Trigger *trigger, const Call *call) \
    { \
        Cursor cursor = {0, 0}; \
        for (PyObject *value; (value = call_next(call, &trigger->first, &cursor)) != NULL;) { \
            if (condition) { \
                return true; \
            } \
        } \
        return false; \
    }

FOR_ANY_ARGUMENT(given, value != Py_None)
FOR_ANY_ARGUMENT(is_true, value == Py_True)
FOR_ANY_ARGUMENT(is_instance, PyType_Check(trigger->subject) && PyObject_TypeCheck(value, (PyTypeObject *)trigger->subject))
FOR_ANY_ARGUMENT(is_text, PyUnicode_Check(value) && PyUnicode_Check(trigger->subject)
                              && PyUnicode_Compare(value, trigger->subject) == 0)

/* Only values of one exact type are compared, so that no code of the program's runs. */
static bool is_among(PyObject *value, PyObject *choices)
{
    for (Py_ssize_t i = 0; PyTuple_Check(choices) && i < PyTuple_GET_SIZE(choices); i++) {
        PyObject *choice = PyTuple_GET_ITEM(choices, i);
        int is_equal = Py_IS_TYPE(value, Py_TYPE(choice)) ? PyObject_RichCompareBool(value, choice, Py_EQ) : 0;
        if (is_equal < 0) {
            PyErr_Clear();
        } else if (is_equal || (PyObject *)Py_TYPE(value) == choice) {
            return true;
        }
    }
    return false;
}

FOR_ANY_ARGUMENT(other_than, !is_among(value, trigger->subject))

/* Only an object of torch's own is asked, so that no code of the program's runs. */
static bool has_false_field(PyObject *value, PyObject *name)
{
    PyObject *field = strncmp(Py_TYPE(value)->tp_name, "torch._C.", 9) == 0 && strstr(Py_TYPE(value)->tp_name, "Options")
                          ? PyObject_GetAttr(value, name)
                          : NULL;
    PyErr_Clear();
    Py_XDECREF(field);
    return field == Py_False;
}

FOR_ANY_ARGUMENT(option_is_false, has_false_field(value, trigger->subject))

static bool holds_several(const Trigger *trigger, const Call *Py_UNUSED(call))
{
    return !PyDict_Check(trigger->subject) || PyDict_GET_SIZE(trigger->subject) > 1;
}

/* Whether some number is not a plain integer within the bounds. In their product, 0 counts as 1, as in strides. */
static bool multiply(const Trigger *trigger, const Call *call, double *product)
{
    Cursor cursor = {0, 0};
    for (PyObject *value; (value = call_next(call, &trigger->first, &cursor)) != NULL;) {
        PyObject *const *items = is_sequence(value) ? PySequence_Fast_ITEMS(value) : &value;
        Py_ssize_t count = is_sequence(value) ? PySequence_Fast_GET_SIZE(value) : value != Py_None;
        for (Py_ssize_t i = 0; i < count; i++) {
            int overflow = 1;
            long long number = PyLong_CheckExact(items[i]) ? PyLong_AsLongLongAndOverflow(items[i], &overflow) : 0;
            if (overflow || number < trigger->low || number > trigger->high) {
                return true;
            }
            *product *= (double)Py_MAX(number, 1);
        }
    }
    return false;
}

static bool outside(const Trigger *trigger, const Call *call)
{
    return multiply(trigger, call, &(double){1});
}

static bool product_outside(const Trigger *trigger, const Call *call)
{
    double product = 1;
    return multiply(trigger, call, &product) || product > (double)trigger->high;
}

const TriggerKind argument_triggers[] = {
    {"given", given, NO_SUBJECT, 0, true},
    {"is_true", is_true, NO_SUBJECT, 0, true},
    {"is_instance", is_instance, SUBJECT_ANY, 0, true},
    {"is_text", is_text, SUBJECT_ANY, IS_OBJECT},
    {"other_than", other_than, SUBJECT_ANY},
    {"option_is_false", option_is_false, SUBJECT_ANY, IS_OBJECT},
    {"holds_several", holds_several, SUBJECT_ANY},
    {"outside", outside, NO_SUBJECT},
    {"product_outside", product_outside, NO_SUBJECT},
    {NULL, NULL, NO_SUBJECT},
};
