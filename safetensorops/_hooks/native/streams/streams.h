#ifndef SAFETENSOROPS_STREAMS_H
#define SAFETENSOROPS_STREAMS_H

#include "../triggers/trigger.h"

extern const TriggerKind streams_triggers[];

int streams_add_to(PyObject *module);

#endif
