/* Triggers decide whether Python needs to see a call. They may fire needlessly, and never raise.
 * Each kind is described beside its constructor in _hooks/triggers.py. */
#ifndef SAFETENSOROPS_TRIGGER_H
#define SAFETENSOROPS_TRIGGER_H

#include "call.h"

typedef struct Trigger Trigger;
typedef bool (*TriggerTest)(const Trigger *, const Call *);

struct Trigger {
    PyObject_HEAD
    TriggerTest test;
    bool needs_keyword;
    bool needs_members; /* it never fires while its AddressSet is empty */
    Argument argument;
    long long low, high;
    PyObject *subject; /* an AddressSet, a tuple of triggers, a str, or None */
};

extern PyTypeObject TriggerType;

static inline bool trigger_fires(const Trigger *trigger, const Call *call)
{
    return trigger->test(trigger, call);
}

/* False if it cannot fire for now. */
bool trigger_is_armed(const Trigger *trigger, bool with_keywords);

typedef struct {
    const char *name;
    TriggerTest test;
    PyTypeObject *subject_type; /* NULL if the kind takes no subject */
} TriggerKind;

/* Each table ends with a NULL name. */
extern const TriggerKind argument_triggers[], tensor_triggers[], operand_triggers[];

#endif
