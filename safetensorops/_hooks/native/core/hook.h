/* A hook: the handlers of one torch callable, and the protocol that runs them around a call. */
#ifndef SAFETENSOROPS_HOOK_H
#define SAFETENSOROPS_HOOK_H

#include "address_map.h"
#include "../triggers/trigger.h"

#ifdef _MSC_VER
#include <intrin.h>
static inline int lowest_bit(uint64_t bits) { unsigned long bit; _BitScanForward64(&bit, bits); return (int)bit; }
static inline int highest_bit(uint64_t bits) { unsigned long bit; _BitScanReverse64(&bit, bits); return (int)bit; }
#else
static inline int lowest_bit(uint64_t bits) { return __builtin_ctzll(bits); }
static inline int highest_bit(uint64_t bits) { return 63 - __builtin_clzll(bits); }
#endif

typedef struct Site Site;

/* These mirror the enums of the same names in _hooks/handlers.py. */
typedef enum { STAGE_BEFORE, STAGE_AFTER, STAGE_FAILED, STAGE_RESULT } Stage;
typedef enum { OUTCOME_ANY, OUTCOME_NOT_SELF, OUTCOME_ON_DEVICE, OUTCOME_RESHAPED, OUTCOME_OVERRUNS } Outcome;
typedef enum { CACHE_KEY_NONE, CACHE_KEY_WITHOUT_FLOATS, CACHE_KEY_WITH_FLOATS, CACHE_KEY_KINDS } CacheKey;

static inline bool needs_snapshot(Outcome outcome)
{
    return outcome >= OUTCOME_RESHAPED;
}

enum { MAX_HANDLERS = 64 }; /* the bits of a mask */

typedef struct {
    const Trigger *trigger;
    CacheKey cache_key;
    Stage stage;
    Outcome outcome;
    AddressMap passed; /* signatures */
    PyObject *callback;
} Handler;

/* The handlers that can fire on a call, given its form and the state of the address sets. */
typedef struct {
    uint64_t key, handlers;
    bool is_quiet; /* in this state, no handler can fire on any call without keywords */
} Armed;

static inline uint64_t armed_key(Form form)
{
    return (form.names_and_types ^ form_mix(form.traits ^ form.traits >> 28, address_sets_state)) | 1;
}

enum { ARMED_BITS = 6, ARMED_SLOTS = 1 << ARMED_BITS };

typedef struct {
    PyObject_VAR_HEAD
    Armed armed[ARMED_SLOTS];
    bool sees_checks;  /* whether it also fires for the calls that a check makes */
    Selector mutated;  /* the arguments whose geometry the call may change */
    PyObject *owner;   /* the tuple that keeps the members alive */
    Handler handlers[1];
} Hook;

extern PyTypeObject HookType;

Armed hook_armed(Hook *hook, const Call *call, Form form);

/* A bit for each of those handlers that must see the call. */
uint64_t hook_fired(Hook *hook, uint64_t armed, const Call *call);

/* The handler need not see this call's signature again. */
int handler_remember(Handler *handler, const Call *call);

/* Make the call, with the fired handlers of the site's hook before and after it. */
PyObject *dispatch(const Site *site, uint64_t fired, const Call *call);

/* Call Python as a check, so that no hook fires inside it. */
PyObject *dispatch_unseen(PyObject *operation, PyObject *callable, PyObject *const *args, Py_ssize_t count);
bool dispatch_is_paused(void);

PyObject *dispatch_operation_checked(PyObject *module, PyObject *unused);
PyObject *dispatch_call_as(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *dispatch_after_check(PyObject *module, PyObject *action);
PyObject *dispatch_on_call_exit(PyObject *module, PyObject *action);

#endif
