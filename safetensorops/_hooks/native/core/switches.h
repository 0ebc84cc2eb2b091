#ifndef SAFETENSOROPS_SWITCHES_H
#define SAFETENSOROPS_SWITCHES_H

#include <Python.h>

extern PyTypeObject SwitchesType;

#endif
