/* Which datasets come back for another epoch. */
#ifndef SAFETENSOROPS_DATASETS_H
#define SAFETENSOROPS_DATASETS_H

#include "../triggers/trigger.h"

bool unless_new_among(const Trigger *trigger, const Call *call);

#endif
