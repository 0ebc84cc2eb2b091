/* A hook: the handlers of one torch callable, and the protocol that runs them around a call. */
#ifndef SAFETENSOROPS_HOOK_H
#define SAFETENSOROPS_HOOK_H

#include "trigger.h"

typedef struct Site Site;

/* These two mirror the enums of the same names in _hooks/handlers.py. */
typedef enum { STAGE_BEFORE, STAGE_AFTER, STAGE_FAILED } Stage;
typedef enum { OUTCOME_ANY, OUTCOME_NOT_SELF, OUTCOME_RESHAPED } Outcome;

enum { MAX_HANDLERS = 32 }; /* the bits of a mask */

typedef struct {
    const Trigger *trigger;
    PyObject *callback;
    Stage stage;
    Outcome outcome;
} Handler;

typedef struct {
    PyObject_VAR_HEAD
    Site *site;
    PyObject *operation; /* the name under which findings are reported */
    PyObject *owner;     /* the tuple that keeps the handlers' members alive */
    Handler handlers[1];
} Hook;

extern PyTypeObject HookType;

/* A bit for each handler whose trigger fires. This is all that a safe call pays. */
static inline uint32_t hook_fired(const Hook *hook, const Call *call)
{
    uint32_t fired = 0;
    for (Py_ssize_t i = 0; hook != NULL && i < Py_SIZE(hook); i++) {
        fired |= (uint32_t)trigger_fires(hook->handlers[i].trigger, call) << i;
    }
    return fired;
}

/* Make the call, with the fired handlers before and after it. */
PyObject *dispatch(Hook *hook, uint32_t fired, const Call *call);

int dispatch_init(void);
PyObject *dispatch_current_operation(PyObject *module, PyObject *unused);
PyObject *dispatch_call_as(PyObject *module, PyObject *const *args, Py_ssize_t count);

#endif
