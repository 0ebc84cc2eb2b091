#ifndef SAFETENSOROPS_INTERLOPERS_H
#define SAFETENSOROPS_INTERLOPERS_H

#include <Python.h>

extern PyMethodDef interloper_functions[];

#endif
