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

struct Site {
    uint64_t quiet_epoch; /* while the address sets are in this epoch, no call without keywords can fire */
    SiteKind kind;
    PyObject *target;
    int flags;             /* of a builtin or method */
    AnyFunction *pointer;  /* the field that is swapped */
    AnyFunction original, thunk;
    bool patched;
    Hook *hook; /* NULL while inactive; borrowed from the active tuple */
};

/* The one site of `target`. Raises TypeError for what cannot be hooked. */
Site *site_for(PyObject *target);

/* The same for a builtin that is known to have a site. */
Site *site_of_builtin(PyObject *builtin);

/* Whether `args`, self included, may stand in for the positional arguments of `call`. */
bool site_accepts(const Site *site, const Call *call, PyObject *args);

/* Make exactly this tuple of hooks active, in one step. */
PyObject *sites_activate(PyObject *module, PyObject *hooks);

/* In thunks.c. */
int site_assign_thunk(Site *site);
PyObject *site_call_original(const Site *site, const Call *call);

#endif
