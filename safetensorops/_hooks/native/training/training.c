#include "training.h"

const TriggerKind training_triggers[] = {
    {NULL, NULL, NO_SUBJECT},
};

int training_add_to(PyObject *Py_UNUSED(module))
{
    return 0;
}
