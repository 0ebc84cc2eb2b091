/* Triggers decide whether Python needs to see a call. They may fire needlessly, and never raise.
 * Each kind is described beside its constructor in _hooks/triggers.py. */
#ifndef SAFETENSOROPS_TRIGGER_H
#define SAFETENSOROPS_TRIGGER_H

#include "form.h"

typedef struct Trigger Trigger;
typedef bool (*TriggerTest)(const Trigger *, const Call *);

typedef enum { NO_SUBJECT, SUBJECT_PARTS, SUBJECT_ADDRESSES, SUBJECT_ANY } SubjectKind;

typedef struct {
    const char *name;
    TriggerTest test;
    SubjectKind subject;
    int needs;       /* traits of its first arguments without which it cannot fire */
    bool is_by_form; /* it gives one answer for all calls of one form, unless that is vague */
} TriggerKind;

/* Except for the combinations, none fires unless an argument of `first` is given, and its AddressSet has members. */
struct Trigger {
    PyObject_HEAD
    TriggerTest test;
    Selector first, second;
    long long low, high;
    PyObject *subject;
    const TriggerKind *kind;
    PyObject *owner; /* the tuple that keeps the members alive */
};

extern PyTypeObject TriggerType;

/* Counts the calls on which triggers are tried, so that those of one call can share their work. */
extern uint64_t calls_tested;

static inline bool trigger_fires(const Trigger *trigger, const Call *call)
{
    return trigger->test(trigger, call);
}

/* False if it cannot fire, for now, on a call of this one's form; or if `call` is NULL, on any without keywords. */
bool trigger_is_armed(const Trigger *trigger, const Call *call, const Form *form);

/* Defines a kind that fires if `test(trigger, item)` holds for some operand among its arguments. */
#define FOR_ANY_OPERAND(name, test) \
    static bool name##_item(const void *trigger, PyObject *item) { return test(trigger, item); } \
    static bool name(const Trigger *trigger, const Call *call) \
    { return any_operand(call, &trigger->first, name##_item, trigger); }

/* Each table ends with a NULL name. */
extern const TriggerKind argument_triggers[], tensor_triggers[], overlap_triggers[], loan_triggers[], value_triggers[];
extern const TriggerKind bounds_triggers[], span_triggers[];

#endif
