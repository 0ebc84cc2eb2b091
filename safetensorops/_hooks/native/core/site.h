/* A site: one function pointer of torch that can be swapped in place.
 * Sites live for ever, so a thunk that someone else has saved always finds the original. */
#ifndef SAFETENSOROPS_SITE_H
#define SAFETENSOROPS_SITE_H

#include "hook.h"

typedef enum {
    SITE_BUILTIN, /* the object's vectorcall field: its hash depends on ml_meth */
    SITE_METHOD,  /* ml_meth, which bound methods share */
    SITE_SETTER,
    SITE_GETITEM, /* a mapping slot, of which each subclass has a copy */
    SITE_SETITEM,
} SiteKind;

typedef void (*AnyFunction)(void);

enum { RECENT_FORMS = 8 };

/* What a quiet call needs comes first. */
struct Site {
    uint64_t quiet_state; /* while the address sets are in this state, no call without keywords can fire */
    AnyFunction original;
    SiteKind kind;
    int flags; /* of a builtin or method */
    PyObject *target;
    struct { uint64_t key, handlers; } recent[RECENT_FORMS]; /* what the hook has armed, the latest first */
    Hook *hook; /* borrowed from the active plan; NULL until the first call has asked for it */
    Py_ssize_t entry; /* its place in the active plan, or -1 */
    AnyFunction *pointer; /* the field that is swapped */
    AnyFunction thunk;
    bool patched;
    PyObject *operation; /* the name under which findings are reported */
    const char *name;    /* the same, for a signal handler */
};

/* The one site of `target`. Raises TypeError for what cannot be hooked. */
Site *site_for(PyObject *target, PyObject *operation);

extern AddressMap sites; /* by target */

/* The same for a builtin that is known to have a site. */
static inline Site *site_of_builtin(PyObject *builtin)
{
    return address_slot(&sites, builtin)->value;
}

/* Whether `args`, self included, may stand in for the positional arguments of `call`. */
bool site_accepts(const Site *site, const Call *call, PyObject *args);

int site_set_patched(Site *site, bool patched);

/* In plan.c. */
extern PyTypeObject PlanType;
PyObject *plan_activate(PyObject *module, PyObject *plan);
int plan_resolve(Site *site);

/* In thunks.c. */
int site_assign_thunk(Site *site);
PyObject *site_call_original(const Site *site, const Call *call);
PyObject *thunks_relay(PyObject *module, PyObject *callable);

#endif
