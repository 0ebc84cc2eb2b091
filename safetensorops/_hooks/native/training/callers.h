/* Who makes a call. Much of what torch writes in Python is seen this way, by a native call that it makes. */
#ifndef SAFETENSOROPS_CALLERS_H
#define SAFETENSOROPS_CALLERS_H

#include "../triggers/trigger.h"

/* Both are borrowed from the running stack, and neither raises. */
PyFrameObject *frame_above(PyFrameObject *frame);
PyCodeObject *code_run_by(PyFrameObject *frame);

/* Whether the running instruction is in an AddressSet of places, or there is none. */
bool is_place_cleared(PyObject *cleared);

bool called_from(const Trigger *trigger, const Call *call);
bool at_uncleared_place(const Trigger *trigger, const Call *call);

extern PyMethodDef caller_functions[];

#endif
