#include "contracts.h"

const TriggerKind contracts_triggers[] = {
    {NULL, NULL, NO_SUBJECT},
};

int contracts_add_to(PyObject *Py_UNUSED(module))
{
    return 0;
}
