#ifndef SAFETENSOROPS_CONTRACTS_H
#define SAFETENSOROPS_CONTRACTS_H

#include "../triggers/trigger.h"

extern const TriggerKind contracts_triggers[];

int contracts_add_to(PyObject *module);

#endif
