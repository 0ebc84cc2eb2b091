#include "form.h"

static inline Py_ALWAYS_INLINE unsigned survey_item(Survey *survey, PyObject *item, unsigned shift)
{
    PyTypeObject *type = Py_TYPE(item);
    if (type == &PyLong_Type || type == &PySlice_Type || type == &PyFloat_Type || item == Py_None || item == Py_Ellipsis) {
        return 0;
    }
    const TensorImpl *tensor = tensor_impl(item);
    if (tensor != NULL) {
        return survey_tensor(survey, tensor, shift);
    }
    if (is_sequence(item) || type == layout.storage_type) {
        survey->form.traits |= IN_EVERY_SLOT(HAS_SHARED_MEMORY);
        return ALL_TRAITS;
    }
    return IS_OBJECT | HAS_RARE_MEMORY;
}

unsigned survey_other(Survey *survey, PyObject *value, unsigned shift)
{
    /* Such a type may die, and leave its address to another. */
    unsigned traits = PyType_HasFeature(Py_TYPE(value), Py_TPFLAGS_HEAPTYPE) ? IS_VAGUE : 0;
    if (!is_sequence(value)) {
        return traits | survey_item(survey, value, shift);
    }
    traits |= PyList_Check(value) ? IS_OBJECT : 0;
    Py_ssize_t count = holds_numbers(value) ? 0 : PySequence_Fast_GET_SIZE(value);
    for (Py_ssize_t i = 0; traits != ALL_TRAITS && i < count; i++) {
        traits |= survey_item(survey, PySequence_Fast_GET_ITEM(value, i), shift);
    }
    if (traits == ALL_TRAITS) { /* the items that were passed over may meet any other operand */
        survey->form.traits |= IN_EVERY_SLOT(HAS_SHARED_MEMORY);
    }
    return traits;
}

void survey_keywords(Survey *survey, const Call *call)
{
    PyObject *name, *value;
    Py_ssize_t index = call_positional_count(call);
    for (Py_ssize_t cursor = 0; call_next_keyword(call, &cursor, &name, &value);) {
        Py_hash_t hash = PyUnicode_Check(name) ? PyUnicode_Type.tp_hash(name) : 0;
        survey->form.names_and_types = form_mix(survey->form.names_and_types, (uint64_t)hash);
        survey_argument(survey, value, index++);
    }
}

static int traits_in_slot(const Form *form, Py_ssize_t index)
{
    return (int)(form->traits >> shift_of_slot(index) & ALL_TRAITS) | (index >= FORM_SLOTS - 1 ? IS_VAGUE : 0);
}

int form_traits(const Form *form, const Call *call, const Selector *selector)
{
    int traits = 0;
    bool is_given = false;
    Py_ssize_t index = 0;
    for (; index < call_positional_count(call); index++) {
        if (selector->positions >> Py_MIN(index, 63) & 1) {
            traits |= traits_in_slot(form, index);
            is_given = true;
        }
    }
    PyObject *name, *value;
    for (Py_ssize_t cursor = 0; call_next_keyword(call, &cursor, &name, &value); index++) {
        if (selects_keyword(selector, name)) {
            traits |= traits_in_slot(form, index);
            is_given = true;
        }
    }
    return is_given ? traits : -1;
}
