/* Triggers that look at the objects from which tensors have borrowed their memory. */
#include "loans.h"
#include "trigger.h"

/* With a type as the subject, only memory that may belong to one of its instances counts. */
static bool is_read_only(const Trigger *trigger, PyObject *object)
{
    const Array *array = as_array(object);
    if (array != NULL && array->flags & ARRAY_WRITEABLE) {
        return false;
    }
    for (; array != NULL && array->base != NULL && trigger->subject != Py_None; array = as_array(object)) {
        object = array->base;
    }
    if (PyType_Check(trigger->subject) && !PyMemoryView_Check(object)
        && !PyObject_TypeCheck(object, (PyTypeObject *)trigger->subject)) {
        return may_lead_to_an_owner(object);
    }
    Py_buffer view;
    if (array != NULL || !PyObject_CheckBuffer(object)) {
        return array != NULL;
    }
    if (!get_buffer(object, &view, PyBUF_STRIDES)) {
        return true;
    }
    bool answer = view.readonly;
    PyBuffer_Release(&view);
    return answer;
}

static bool has_read_only_lender(const Trigger *trigger, PyObject *item)
{
    const StorageImpl *storage = storage_behind(item);
    PyObject *lender = storage == NULL ? NULL : storage_lender(storage);
    return lender != NULL && is_read_only(trigger, lender);
}

static bool has_lost_its_buffer(const Trigger *Py_UNUSED(trigger), PyObject *item)
{
    const StorageImpl *storage = storage_behind(item);
    PyObject *lender = storage == NULL ? NULL : lender_by(storage, &layout.buffer_loan);
    Py_buffer view;
    if (lender == NULL || as_array(lender) != NULL) {
        return false;
    }
    if (!get_buffer(lender, &view, PyBUF_STRIDES)) {
        return true;
    }
    uintptr_t start = (uintptr_t)view.buf, stop = start + (size_t)view.len, data = (uintptr_t)storage_data(storage);
    PyBuffer_Release(&view);
    return data < start || data + (size_t)storage_nbytes(storage) > stop;
}

FOR_ANY_OPERAND(read_only, is_read_only)
FOR_ANY_OPERAND(borrowed_read_only, has_read_only_lender)
FOR_ANY_OPERAND(lost_its_buffer, has_lost_its_buffer)

const TriggerKind loan_triggers[] = {
    {"read_only", read_only, SUBJECT_ANY, HAS_RARE_MEMORY},
    {"borrowed_read_only", borrowed_read_only, SUBJECT_ANY, HAS_ODD_MEMORY},
    {"lost_its_buffer", lost_its_buffer, NO_SUBJECT, HAS_ODD_MEMORY},
    {NULL, NULL, NO_SUBJECT},
};
