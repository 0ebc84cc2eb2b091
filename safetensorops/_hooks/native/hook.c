#include "hook.h"

#include <stddef.h>

#include "site.h"

static int parse_handler(PyObject *description, Handler *handler)
{
    int stage, outcome;
    if (!PyTuple_Check(description)) {
        PyErr_Format(PyExc_TypeError, "a handler is a tuple, not %R", description);
        return -1;
    }
    if (!PyArg_ParseTuple(description, "O!Oii", &TriggerType, &handler->trigger, &handler->callback, &stage,
                          &outcome)) {
        return -1;
    }
    handler->stage = (Stage)stage;
    handler->outcome = (Outcome)outcome;
    return 0;
}

static PyObject *hook_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    PyObject *target, *operation, *handlers;
    if (!PyArg_ParseTuple(args, "OUO!", &target, &operation, &PyTuple_Type, &handlers)) {
        return NULL;
    }
    if (PyTuple_GET_SIZE(handlers) > MAX_HANDLERS) {
        return PyErr_Format(PyExc_ValueError, "%U has more than %d handlers", operation, MAX_HANDLERS);
    }
    Site *site = site_for(target);
    Hook *hook = site == NULL ? NULL : (Hook *)type->tp_alloc(type, PyTuple_GET_SIZE(handlers));
    if (hook == NULL) {
        return NULL;
    }
    hook->site = site;
    hook->operation = Py_NewRef(operation);
    hook->owner = Py_NewRef(handlers);
    for (Py_ssize_t i = 0; i < Py_SIZE(hook); i++) {
        if (parse_handler(PyTuple_GET_ITEM(handlers, i), &hook->handlers[i]) < 0) {
            Py_DECREF(hook);
            return NULL;
        }
    }
    return (PyObject *)hook;
}

void hook_arm(Hook *hook)
{
    hook->epoch = address_sets_epoch;
    hook->armed[false] = hook->armed[true] = 0;
    for (Py_ssize_t i = 0; i < Py_SIZE(hook); i++) {
        hook->armed[false] |= (uint32_t)trigger_is_armed(hook->handlers[i].trigger, false) << i;
        hook->armed[true] |= (uint32_t)trigger_is_armed(hook->handlers[i].trigger, true) << i;
    }
}

static void hook_dealloc(PyObject *self)
{
    Py_DECREF(((Hook *)self)->operation);
    Py_DECREF(((Hook *)self)->owner);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject HookType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "safetensorops._hooks._core.Hook",
    .tp_doc = "Hook(target, operation, ((trigger, callback, stage, outcome), ...)), inert until activated.",
    .tp_basicsize = offsetof(Hook, handlers),
    .tp_itemsize = sizeof(Handler),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = hook_new,
    .tp_dealloc = hook_dealloc,
};
