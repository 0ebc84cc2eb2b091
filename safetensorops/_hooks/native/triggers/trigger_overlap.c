/* Triggers that look at which bytes the operands share. */
#include "extents.h"
#include "trigger.h"
#include "views.h"

static bool gather(const void *extents, PyObject *item)
{
    const TensorImpl *tensor = tensor_impl(item);
    if (tensor != NULL) {
        extents_add((Extents *)extents, tensor);
    }
    return false;
}

static bool may_overlap(const Trigger *trigger, const Call *call)
{
    Extents extents;
    extents_init(&extents);
    any_operand(call, &trigger->first, gather, &extents);
    if (extents.count > 0) {
        extents.group = 1;
        any_operand(call, &trigger->second, gather, &extents);
    }
    bool meet = extents.count > 1 && extents_may_share(&extents, trigger->low);
    extents_release(&extents);
    return meet;
}

static bool selection_may_overlap(const Trigger *trigger, const Call *call)
{
    Cursor cursor = {0, 0};
    PyObject *indexed = call_first(call, &trigger->first), *index = call_next(call, &trigger->second, &cursor),
             *value = call_next(call, &trigger->second, &cursor);
    if (value == NULL || !may_overlap(trigger, call)) {
        return false;
    }
    const TensorImpl *whole = strided_tensor(indexed), *other = strided_tensor(value);
    if (whole == NULL) {
        return true;
    }
    ShapeBuffer buffer;
    View selection = view_of(whole), source = other == NULL ? selection : view_of(other);
    return !view_select(&selection, index, &buffer) || (other != NULL && views_may_share(&selection, &source, true));
}

static inline bool overlaps_itself_test(const Trigger *Py_UNUSED(trigger), PyObject *item)
{
    const TensorImpl *tensor = strided_tensor(item);
    return tensor != NULL && view_may_overlap_itself(tensor_shape(tensor));
}
FOR_ANY_OPERAND(overlaps_itself, overlaps_itself_test)

const TriggerKind overlap_triggers[] = {
    {"may_overlap", may_overlap, NO_SUBJECT, HAS_SHARED_MEMORY},
    {"selection_may_overlap", selection_may_overlap, NO_SUBJECT, HAS_SHARED_MEMORY},
    {"overlaps_itself", overlaps_itself, NO_SUBJECT, IS_OBJECT},
    {NULL, NULL, NO_SUBJECT},
};
