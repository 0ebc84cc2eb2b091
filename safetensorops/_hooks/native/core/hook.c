#include "hook.h"

#include <stddef.h>

#include "signature.h"

enum { MOST_SIGNATURES = 2048 }; /* then the table starts afresh */

static uint64_t find_armed(const Hook *hook, const Call *call, const Form *form)
{
    uint64_t armed = 0;
    for (Py_ssize_t i = 0; i < Py_SIZE(hook); i++) {
        armed |= (uint64_t)trigger_is_armed(hook->handlers[i].trigger, call, form) << i;
    }
    return armed;
}

Armed hook_armed(Hook *hook, const Call *call, Form form)
{
    uint64_t key = armed_key(form);
    Armed *pair = &hook->armed[key >> (64 - ARMED_BITS) & ~1u];
    if (pair[0].key != key && pair[1].key != key) {
        pair[1] = pair[0];
        pair[0] = (Armed){key, find_armed(hook, call, &form), find_armed(hook, NULL, NULL) == 0};
    }
    return pair[pair[0].key != key];
}

uint64_t hook_fired(Hook *hook, uint64_t armed, const Call *call)
{
    const void *signatures[CACHE_KEY_KINDS] = {NULL};
    uint64_t fired = 0;
    calls_tested++;
    for (uint64_t rest = armed; rest != 0; rest &= rest - 1) {
        const Handler *handler = &hook->handlers[lowest_bit(rest)];
        if (!trigger_fires(handler->trigger, call)) {
            continue;
        }
        const void **signature = &signatures[handler->cache_key];
        if (handler->passed.count > 0 && *signature == NULL) {
            *signature = signature_of(call, handler->cache_key == CACHE_KEY_WITH_FLOATS);
        }
        if (*signature == NULL || address_map_get(&handler->passed, *signature) == NULL) {
            fired |= rest & (~rest + 1);
        }
    }
    return fired;
}

int handler_remember(Handler *handler, const Call *call)
{
    void *signature = handler->cache_key == CACHE_KEY_NONE ? NULL : signature_of(call, handler->cache_key == CACHE_KEY_WITH_FLOATS);
    if (handler->passed.count == MOST_SIGNATURES) {
        address_map_clear(&handler->passed);
    }
    return signature == NULL ? 0 : address_map_put(&handler->passed, signature, signature);
}

static int parse_handler(PyObject *description, Handler *handler)
{
    int stage, outcome, cache_key;
    if (!PyTuple_Check(description)) {
        PyErr_Format(PyExc_TypeError, "a handler is a tuple, not %R", description);
        return -1;
    }
    if (!PyArg_ParseTuple(description, "O!Oiii", &TriggerType, &handler->trigger, &handler->callback, &stage,
                          &outcome, &cache_key)) {
        return -1;
    }
    handler->stage = (Stage)stage;
    handler->outcome = (Outcome)outcome;
    handler->cache_key = cache_key > 0 && cache_key < CACHE_KEY_KINDS ? (CacheKey)cache_key : CACHE_KEY_NONE;
    return 0;
}

static PyObject *hook_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    PyObject *handlers;
    Selector mutated;
    int sees_checks;
    if (!PyArg_ParseTuple(args, "O!O&p", &PyTuple_Type, &handlers, selector_from_python, &mutated, &sees_checks)) {
        return NULL;
    }
    if (PyTuple_GET_SIZE(handlers) > MAX_HANDLERS) {
        return PyErr_Format(PyExc_ValueError, "a hook cannot have more than %d handlers", MAX_HANDLERS);
    }
    Hook *hook = (Hook *)type->tp_alloc(type, PyTuple_GET_SIZE(handlers));
    if (hook == NULL) {
        return NULL;
    }
    hook->owner = Py_NewRef(args);
    hook->mutated = mutated;
    hook->sees_checks = sees_checks;
    for (Py_ssize_t i = 0; i < Py_SIZE(hook); i++) {
        if (parse_handler(PyTuple_GET_ITEM(handlers, i), &hook->handlers[i]) < 0) {
            Py_DECREF(hook);
            return NULL;
        }
    }
    return (PyObject *)hook;
}

static void hook_dealloc(PyObject *self)
{
    for (Py_ssize_t i = 0; i < Py_SIZE(self); i++) {
        address_map_clear(&((Hook *)self)->handlers[i].passed);
    }
    Py_DECREF(((Hook *)self)->owner);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject HookType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "safetensorops._hooks._core.Hook",
    .tp_doc = "Hook(((trigger, callback, stage, outcome, cache_key), ...), mutated arguments, sees checks)",
    .tp_basicsize = offsetof(Hook, handlers),
    .tp_itemsize = sizeof(Handler),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = hook_new,
    .tp_dealloc = hook_dealloc,
};
