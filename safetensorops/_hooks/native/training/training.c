#include "training.h"

#include "callers.h"
#include "constructors.h"
#include "datasets.h"
#include "history.h"
#include "steps.h"
#include "temporaries.h"

const TriggerKind training_triggers[] = {
    {"called_from", called_from, SUBJECT_ANY},
    {"at_uncleared_place", at_uncleared_place, SUBJECT_ANY},
    {"writes_temporary", writes_temporary, SUBJECT_ANY, MAY_BE_TEMPORARY},
    {"temporary_base", temporary_base, NO_SUBJECT, HAS_SHARED_MEMORY},
    {"initialises_temporary", initialises_temporary, SUBJECT_ANY},
    {"shares_storage", shares_storage, SUBJECT_ANY, IS_OBJECT},
    {"may_alias_snapshot", may_alias_snapshot, NO_SUBJECT, IS_OBJECT},
    {"follows_new_parameter", follows_new_parameter, NO_SUBJECT},
    {"unless_new_among", unless_new_among, SUBJECT_ANY},
    {"ends_step", ends_step, NO_SUBJECT},
    {"ends_step_after_news", ends_step_after_news, NO_SUBJECT},
    {"ends_step_with_cached_casts", ends_step_with_cached_casts, NO_SUBJECT},
    {NULL, NULL, NO_SUBJECT},
};

/* The list of all objects holds tuples that other threads are still building, so it must not outlive the GIL. */
static PyObject *instances_among(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *list_all, *kinds;
    if (!PyArg_ParseTuple(args, "OO!", &list_all, &PyTuple_Type, &kinds)) {
        return NULL;
    }
    PyObject *found = PyList_New(0), *all = found == NULL ? NULL : PyObject_CallNoArgs(list_all);
    for (Py_ssize_t i = 0; all != NULL && PyList_Check(all) && i < PyList_GET_SIZE(all); i++) {
        PyObject *object = PyList_GET_ITEM(all, i);
        bool is_wanted = false;
        for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(kinds); k++) {
            PyObject *kind = PyTuple_GET_ITEM(kinds, k);
            is_wanted |= object == kind || PyObject_TypeCheck(object, (PyTypeObject *)kind);
        }
        if (is_wanted && PyList_Append(found, object) < 0) {
            Py_CLEAR(all);
        }
    }
    if (all == NULL) {
        Py_CLEAR(found);
    }
    Py_XDECREF(all);
    return found;
}

static PyMethodDef functions[] = {
    {"instances_among", instances_among, METH_VARARGS,
     "instances_among(list_all, classes): those classes and their instances, of the objects that list_all() gives."},
    {NULL, NULL, 0, NULL},
};

int training_add_to(PyObject *module)
{
    PyMethodDef *tables[] = {functions, caller_functions, constructor_functions,
                             history_functions, step_functions, temporary_functions};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(tables); i++) {
        if (PyModule_AddFunctions(module, tables[i]) < 0) {
            return -1;
        }
    }
    return 0;
}
