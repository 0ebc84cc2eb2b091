/* The end of an optimizer's step, which shows as the end of the profiler's range that torch puts round each. */
#ifndef SAFETENSOROPS_STEPS_H
#define SAFETENSOROPS_STEPS_H

#include "../triggers/trigger.h"

bool ends_step(const Trigger *trigger, const Call *call);
bool ends_step_after_news(const Trigger *trigger, const Call *call);
bool ends_step_with_cached_casts(const Trigger *trigger, const Call *call);

extern PyMethodDef step_functions[];

#endif
