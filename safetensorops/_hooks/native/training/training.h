/* Triggers and notes for the rules on training. Each is described beside its name in _hooks/training.py. */
#ifndef SAFETENSOROPS_TRAINING_H
#define SAFETENSOROPS_TRAINING_H

#include "../triggers/trigger.h"

extern const TriggerKind training_triggers[];

int training_add_to(PyObject *module);

#endif
