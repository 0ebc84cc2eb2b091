#include "datasets.h"

#include "../core/address_map.h"
#include "../core/notes.h"

enum { MOST_REMEMBERED = 64 };

/* An object that has been met is known by its having a weak reference, since a new one may well get its address. */
static bool remember(PyObject *object)
{
    static PyObject *references[MOST_REMEMBERED];
    for (int i = 0; i < MOST_REMEMBERED; i++) {
        if (references[i] == NULL || weak_reference_is_dead(references[i])) {
            PyObject *reference = PyWeakref_NewRef(object, NULL);
            PyErr_Clear();
            Py_XSETREF(references[i], reference);
            return reference != NULL;
        }
    }
    return false;
}

bool unless_new_among(const Trigger *trigger, const Call *call)
{
    PyObject *object = call_first(call, &trigger->first);
    bool is_among = object != NULL && Py_IS_TYPE(trigger->subject, &AddressSetType)
                    && address_map_get(&((AddressSet *)trigger->subject)->map, Py_TYPE(object)) != NULL;
    return !is_among || may_be_weakly_referenced(object) || !remember(object);
}
