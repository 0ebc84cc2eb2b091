/* A hook: the handlers of one torch callable, and the protocol that runs them around a call. */
#ifndef SAFETENSOROPS_HOOK_H
#define SAFETENSOROPS_HOOK_H

#include "address_map.h"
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
    uint64_t epoch;      /* of the address sets, when `armed` was worked out */
    uint32_t armed[2];   /* the handlers that can fire on a call without keywords, and with them */
    Handler handlers[1];
} Hook;

extern PyTypeObject HookType;

void hook_arm(Hook *hook);

/* A bit for each handler whose trigger fires. This is all that a safe call pays. */
static inline uint32_t hook_fired(Hook *hook, const Call *call)
{
    if (hook == NULL) {
        return 0;
    }
    if (hook->epoch != address_sets_epoch) {
        hook_arm(hook);
    }
    uint32_t fired = 0;
    for (uint32_t i = 0, rest = hook->armed[call_has_keywords(call)]; rest != 0; i++, rest >>= 1) {
        fired |= (uint32_t)((rest & 1) && trigger_fires(hook->handlers[i].trigger, call)) << i;
    }
    return fired;
}

/* Make the call, with the fired handlers before and after it. */
PyObject *dispatch(Hook *hook, uint32_t fired, const Call *call);

int dispatch_init(void);
PyObject *dispatch_current_operation(PyObject *module, PyObject *unused);
PyObject *dispatch_call_as(PyObject *module, PyObject *const *args, Py_ssize_t count);

#endif
