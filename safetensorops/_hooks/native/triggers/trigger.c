#include "trigger.h"

#include "../core/address_map.h"
#include "../contracts/contracts.h"
#include "../streams/streams.h"
#include "../training/training.h"

uint64_t calls_tested;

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

static bool none_of(const Trigger *trigger, const Call *call)
{
    return !any_of(trigger, call);
}

static bool nonempty(const Trigger *trigger, const Call *Py_UNUSED(call))
{
    return ((AddressSet *)trigger->subject)->map.count > 0;
}

static bool empty(const Trigger *trigger, const Call *call)
{
    return !nonempty(trigger, call);
}

/* In order, so that `any_of` takes the greatest of its parts, and `all_of` the least. */
typedef enum { NEVER_FIRES, MAY_FIRE, ALWAYS_FIRES } Forecast;

static Forecast forecast(const Trigger *trigger, const Call *call, const Form *form)
{
    const TriggerKind *kind = trigger->kind;
    if (kind->subject == SUBJECT_PARTS) {
        Forecast least = ALWAYS_FIRES, greatest = NEVER_FIRES;
        for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(trigger->subject); i++) {
            Forecast each = forecast(part(trigger, i), call, form);
            least = Py_MIN(least, each);
            greatest = Py_MAX(greatest, each);
        }
        return trigger->test == all_of ? least : trigger->test == any_of ? greatest : (Forecast)(ALWAYS_FIRES - greatest);
    }
    if (trigger->test == nonempty || trigger->test == empty) {
        return trigger_fires(trigger, NULL) ? ALWAYS_FIRES : NEVER_FIRES;
    }
    if (kind->subject == SUBJECT_ADDRESSES && !nonempty(trigger, NULL)) {
        return NEVER_FIRES;
    }
    int traits = call == NULL ? -1 : form_traits(form, call, &trigger->first);
    if (traits < 0) {
        bool may_do_without = call == NULL || (kind->needs == 0 && !kind->is_by_form);
        return may_do_without && trigger->first.positions != 0 ? MAY_FIRE : NEVER_FIRES;
    }
    if (kind->needs & ~traits) {
        return NEVER_FIRES;
    }
    return !kind->is_by_form || traits & IS_VAGUE ? MAY_FIRE : trigger_fires(trigger, call) ? ALWAYS_FIRES : NEVER_FIRES;
}

bool trigger_is_armed(const Trigger *trigger, const Call *call, const Form *form)
{
    return forecast(trigger, call, form) != NEVER_FIRES;
}

static const TriggerKind general_triggers[] = {
    {"any_of", any_of, SUBJECT_PARTS},
    {"all_of", all_of, SUBJECT_PARTS},
    {"none_of", none_of, SUBJECT_PARTS},
    {"nonempty", nonempty, SUBJECT_ADDRESSES},
    {"empty", empty, SUBJECT_ADDRESSES},
    {NULL, NULL, NO_SUBJECT},
};

static const TriggerKind *find_kind(const char *name)
{
    const TriggerKind *tables[] = {general_triggers, argument_triggers, tensor_triggers, overlap_triggers,
                                   loan_triggers, span_triggers, value_triggers, bounds_triggers,
                                   contracts_triggers, streams_triggers, training_triggers};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(tables); i++) {
        for (const TriggerKind *kind = tables[i]; kind->name != NULL; kind++) {
            if (strcmp(kind->name, name) == 0) {
                return kind;
            }
        }
    }
    return NULL;
}

static bool suits(SubjectKind kind, PyObject *subject)
{
    if (kind != SUBJECT_PARTS) {
        return kind == SUBJECT_ADDRESSES ? Py_IS_TYPE(subject, &AddressSetType) : kind == SUBJECT_ANY || subject == Py_None;
    }
    bool valid = PyTuple_Check(subject);
    for (Py_ssize_t i = 0; valid && i < PyTuple_GET_SIZE(subject); i++) {
        valid = Py_IS_TYPE(PyTuple_GET_ITEM(subject, i), &TriggerType);
    }
    return valid;
}

static PyObject *trigger_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    const char *name;
    Trigger *trigger = (Trigger *)type->tp_alloc(type, 0);
    if (trigger == NULL) {
        return NULL;
    }
    trigger->owner = Py_NewRef(args);
    if (PyArg_ParseTuple(args, "sO&O&LLO", &name, selector_from_python, &trigger->first, selector_from_python,
                         &trigger->second, &trigger->low, &trigger->high, &trigger->subject)) {
        trigger->kind = find_kind(name);
        if (trigger->kind != NULL && suits(trigger->kind->subject, trigger->subject)) {
            trigger->test = trigger->kind->test;
            return (PyObject *)trigger;
        }
        PyErr_Format(PyExc_ValueError, "no trigger is described by %R", args);
    }
    Py_DECREF(trigger);
    return NULL;
}

static void trigger_dealloc(PyObject *self)
{
    Py_DECREF(((Trigger *)self)->owner);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *trigger_fires_on(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    if (count != 2 || !PyTuple_Check(args[0]) || !PyDict_Check(args[1])) {
        return PyErr_Format(PyExc_TypeError, "fires takes a tuple and a dict");
    }
    Call call = call_from_tuple(NULL, args[0], args[1]);
    calls_tested++;
    return PyBool_FromLong(trigger_fires((Trigger *)self, &call));
}

static PyMethodDef trigger_methods[] = {
    {"fires", (PyCFunction)(void (*)(void))trigger_fires_on, METH_FASTCALL,
     "fires(args, kwargs), for a callable that is written in Python and so has no native hook."},
    {NULL, NULL, 0, NULL},
};

PyTypeObject TriggerType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "safetensorops._hooks._core.Trigger",
    .tp_doc = "Trigger(kind, first arguments, second arguments, low, high, subject)",
    .tp_basicsize = sizeof(Trigger),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = trigger_new,
    .tp_dealloc = trigger_dealloc,
    .tp_methods = trigger_methods,
};
