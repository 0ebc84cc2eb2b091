#include "trigger.h"

#include "address_map.h"

static const Trigger *part(const Trigger *trigger, Py_ssize_t index)
{
    return (const Trigger *)PyTuple_GET_ITEM(trigger->subject, index);
}

static bool any_of(const Trigger *trigger, const Call *call)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(trigger->subject); i++) {
        if (trigger_fires(part(trigger, i), call)) {
            return true;
        }
    }
    return false;
}

static bool all_of(const Trigger *trigger, const Call *call)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(trigger->subject); i++) {
        if (!trigger_fires(part(trigger, i), call)) {
            return false;
        }
    }
    return true;
}

bool trigger_is_armed(const Trigger *trigger, bool with_keywords)
{
    if (trigger->test == any_of || trigger->test == all_of) {
        Py_ssize_t armed = 0, parts = PyTuple_GET_SIZE(trigger->subject);
        for (Py_ssize_t i = 0; i < parts; i++) {
            armed += trigger_is_armed(part(trigger, i), with_keywords);
        }
        return trigger->test == any_of ? armed > 0 : armed == parts;
    }
    if (trigger->needs_members && ((AddressSet *)trigger->subject)->map.count == 0) {
        return false;
    }
    return with_keywords || !trigger->needs_keyword;
}

static const TriggerKind combinations[] = {
    {"any_of", any_of, &PyTuple_Type},
    {"all_of", all_of, &PyTuple_Type},
    {NULL, NULL, NULL},
};

static const TriggerKind *find_kind(const char *name)
{
    const TriggerKind *tables[] = {combinations, argument_triggers, tensor_triggers, operand_triggers, NULL};
    for (const TriggerKind **table = tables; *table != NULL; table++) {
        for (const TriggerKind *kind = *table; kind->name != NULL; kind++) {
            if (strcmp(kind->name, name) == 0) {
                return kind;
            }
        }
    }
    return NULL;
}

static bool suits(const TriggerKind *kind, PyObject *subject)
{
    if (kind->subject_type == NULL ? subject != Py_None : !Py_IS_TYPE(subject, kind->subject_type)) {
        return false;
    }
    for (Py_ssize_t i = 0; PyTuple_Check(subject) && i < PyTuple_GET_SIZE(subject); i++) {
        if (!Py_IS_TYPE(PyTuple_GET_ITEM(subject, i), &TriggerType)) {
            return false;
        }
    }
    return true;
}

/* These kinds, which guard the `out` of most operations, never fire without their argument. */
static bool needs_keyword(const char *kind, Argument argument)
{
    return argument.position < 0 && argument.name != Py_None
           && (strcmp(kind, "given") == 0 || strcmp(kind, "watched") == 0 || strcmp(kind, "foreign") == 0);
}

static PyObject *trigger_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    const char *name;
    Argument argument;
    long long low, high;
    PyObject *subject;
    if (!PyArg_ParseTuple(args, "s(nO)LLO", &name, &argument.position, &argument.name, &low, &high, &subject)) {
        return NULL;
    }
    const TriggerKind *kind = find_kind(name);
    if (kind == NULL || !suits(kind, subject) || !(argument.name == Py_None || PyUnicode_Check(argument.name))) {
        return PyErr_Format(PyExc_ValueError, "no trigger is described by %R", args);
    }
    Trigger *trigger = (Trigger *)type->tp_alloc(type, 0);
    if (trigger != NULL) {
        trigger->test = kind->test;
        trigger->needs_keyword = needs_keyword(name, argument);
        trigger->needs_members = strcmp(name, "nonempty") == 0 || strcmp(name, "watched") == 0;
        trigger->argument = (Argument){argument.position, Py_NewRef(argument.name)};
        trigger->low = low;
        trigger->high = high;
        trigger->subject = Py_NewRef(subject);
    }
    return (PyObject *)trigger;
}

static void trigger_dealloc(PyObject *self)
{
    Py_DECREF(((Trigger *)self)->argument.name);
    Py_DECREF(((Trigger *)self)->subject);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject TriggerType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "safetensorops._hooks._core.Trigger",
    .tp_doc = "Trigger(kind, (position, name), low, high, subject)",
    .tp_basicsize = sizeof(Trigger),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = trigger_new,
    .tp_dealloc = trigger_dealloc,
};
