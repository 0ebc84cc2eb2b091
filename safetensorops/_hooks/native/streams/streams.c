#include "streams.h"

const TriggerKind streams_triggers[] = {
    {NULL, NULL, NO_SUBJECT},
};

int streams_add_to(PyObject *Py_UNUSED(module))
{
    return 0;
}
