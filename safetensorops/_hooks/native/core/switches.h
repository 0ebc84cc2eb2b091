#ifndef SAFETENSOROPS_SWITCHES_H
#define SAFETENSOROPS_SWITCHES_H

#include <Python.h>

extern PyTypeObject SwitchesType;

typedef struct Switches Switches;

/* Restore all that this thread has thrown. Returns what `switches_throw_again` takes, which may be NULL. */
Switches *switches_lift(void);
void switches_throw_again(Switches *innermost);

#endif
