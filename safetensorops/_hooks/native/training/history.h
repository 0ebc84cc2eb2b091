/* When and where recent parameters and snapshots were made, on a clock that also counts optimizers' steps. */
#ifndef SAFETENSOROPS_HISTORY_H
#define SAFETENSOROPS_HISTORY_H

#include "../triggers/trigger.h"

uint64_t history_tick(void);

/* The time of the latest event that makes the next step of each optimizer worth a look. */
extern uint64_t history_latest_news;

/* The time of the latest snapshot or edit. Only the first step after one need be noted for each parameter. */
extern uint64_t history_latest_snapshot;
void history_note_stepped(PyObject *parameter);

bool may_alias_snapshot(const Trigger *trigger, const Call *call);
bool follows_new_parameter(const Trigger *trigger, const Call *call);

extern PyMethodDef history_functions[];

#endif
