/* What one pass over a call's arguments shows. Most triggers need a trait that ordinary calls lack, so a hook
 * looks up by these which of its triggers are worth trying at all. */
#ifndef SAFETENSOROPS_TRAITS_H
#define SAFETENSOROPS_TRAITS_H

#include "../core/call.h"
#include "../core/layout.h"

enum {
    HAS_KEYWORDS = 1,
    HAS_TRUE = 2,
    HAS_DEVICE_MEMORY = 4,
    HAS_ODD_MEMORY = 8,     /* anything but an aligned block that its storage can resize; no storage at all, too */
    HAS_SHARED_MEMORY = 16, /* two operands may meet */
    ALL_TRAITS = 31,
};

enum { FEW_OPERANDS = 6, USUAL_ALIGNMENT = 16 };

typedef struct {
    unsigned traits, count;
    const StorageImpl *storages[FEW_OPERANDS];
} Survey;

static inline void survey_item(Survey *survey, PyObject *item)
{
    const TensorImpl *tensor = tensor_impl(item);
    if (tensor == NULL) {
        bool is_opaque = is_sequence(item) || Py_IS_TYPE(item, layout.storage_type);
        survey->traits |= item == Py_True ? HAS_TRUE : is_opaque ? ALL_TRAITS & ~HAS_KEYWORDS : 0;
        return;
    }
    const StorageImpl *storage = tensor_storage(tensor);
    if (storage == NULL || survey->count == FEW_OPERANDS) {
        survey->traits |= HAS_DEVICE_MEMORY | HAS_ODD_MEMORY | HAS_SHARED_MEMORY;
        return;
    }
    uintptr_t data = (uintptr_t)storage_data(storage);
    if (data == 0 || data % USUAL_ALIGNMENT != 0 || !storage_is_resizable(storage)) {
        survey->traits |= HAS_ODD_MEMORY | HAS_SHARED_MEMORY;
    }
    survey->traits |= storage_is_on_host(storage) ? 0 : HAS_DEVICE_MEMORY;
    for (unsigned i = 0; i < survey->count; i++) {
        survey->traits |= survey->storages[i] == storage ? HAS_SHARED_MEMORY : 0;
    }
    survey->storages[survey->count++] = storage;
}

static inline void survey_argument(Survey *survey, PyObject *value)
{
    if (!is_sequence(value) || PySequence_Fast_GET_SIZE(value) > FEW_OPERANDS) {
        survey_item(survey, value);
        return;
    }
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); i++) {
        survey_item(survey, PySequence_Fast_GET_ITEM(value, i));
    }
}

static inline unsigned traits_of(const Call *call)
{
    Survey survey;
    survey.traits = survey.count = 0;
    if (call->self != NULL) {
        survey_item(&survey, call->self);
    }
    for (Py_ssize_t i = 0; i < call->count; i++) {
        survey_argument(&survey, call->items[i]);
    }
    PyObject *name, *value;
    for (Py_ssize_t cursor = 0; call_next_keyword(call, &cursor, &name, &value);) {
        survey.traits |= HAS_KEYWORDS;
        survey_argument(&survey, value);
    }
    return survey.traits;
}

#endif
