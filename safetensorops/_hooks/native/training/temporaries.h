/* Who else holds a tensor, and its memory. */
#ifndef SAFETENSOROPS_TEMPORARIES_H
#define SAFETENSOROPS_TEMPORARIES_H

#include "../triggers/trigger.h"

bool writes_temporary(const Trigger *trigger, const Call *call);
bool temporary_base(const Trigger *trigger, const Call *call);
bool initialises_temporary(const Trigger *trigger, const Call *call);
bool shares_storage(const Trigger *trigger, const Call *call);

extern PyMethodDef temporary_functions[];

#endif
