/* The legacy constructors, such as torch.Tensor(2, 3) and torch.FloatTensor(2, 3), which are slots of types. */
#ifndef SAFETENSOROPS_CONSTRUCTORS_H
#define SAFETENSOROPS_CONSTRUCTORS_H

#include <Python.h>

extern PyMethodDef constructor_functions[];

#endif
