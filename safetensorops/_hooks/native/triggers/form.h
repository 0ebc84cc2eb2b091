/* A call's form: the names and types of its arguments, and a few traits of each. It takes one pass to find, and a
 * program's calls have few forms, so a hook works out once for each which of its triggers are worth trying at all. */
#ifndef SAFETENSOROPS_FORM_H
#define SAFETENSOROPS_FORM_H

#include "../core/call.h"
#include "loans.h"

/* A list has the traits of all its items. */
enum {
    IS_OBJECT = 1, /* anything but a number, a slice, None, an ellipsis or a tuple of those */
    HAS_INTEGERS = 2,
    HAS_DEVICE_MEMORY = 4,
    HAS_ODD_MEMORY = 8,     /* anything but an aligned block that its storage can resize */
    HAS_SHARED_MEMORY = 16, /* it may meet another operand */
    MAY_BE_TEMPORARY = 32,
    HAS_RARE_MEMORY = 64, /* a misaligned tensor; any other object, but for a writeable array in NumPy's own memory */
    IS_VAGUE = 128,       /* the form does not tell its type, or gives it traits that it may lack */
    ALL_TRAITS = 255,
};

enum { FORM_SLOTS = 8, FEW_OPERANDS = 6, USUAL_ALIGNMENT = 16 };

#define IN_EVERY_SLOT(traits) ((traits) * UINT64_C(0x0101010101010101))

typedef struct {
    uint64_t names_and_types; /* a hash */
    uint64_t traits;          /* a byte for each argument; the last is for all later ones too */
} Form;

typedef struct {
    Form form;
    unsigned count;
    const StorageImpl *storages[FEW_OPERANDS];
    unsigned shifts[FEW_OPERANDS];
} Survey;

static inline unsigned shift_of_slot(Py_ssize_t index)
{
    return 8 * (unsigned)Py_MIN(index, FORM_SLOTS - 1);
}

static inline uint64_t form_mix(uint64_t hash, uint64_t word)
{
    return (hash + word) * 0x9E3779B97F4A7C15ull;
}

static inline Py_ALWAYS_INLINE unsigned survey_tensor(Survey *survey, const TensorImpl *tensor, unsigned shift)
{
    const StorageImpl *storage = tensor_storage(tensor);
    if (storage == NULL) {
        return ALL_TRAITS;
    }
    unsigned traits = IS_OBJECT | HAS_INTEGERS * tensor_has_integers(tensor) | HAS_DEVICE_MEMORY * !storage_is_on_host(storage);
    uintptr_t data = (uintptr_t)storage_data(storage);
    if (data % USUAL_ALIGNMENT != 0 && (data & (uintptr_t)(tensor_itemsize(tensor) - 1)) != 0) {
        traits |= HAS_RARE_MEMORY;
    }
    bool is_odd = data == 0 || data % USUAL_ALIGNMENT != 0 || !storage_is_resizable(storage);
    if (is_odd || survey->count == FEW_OPERANDS) {
        survey->form.traits |= IN_EVERY_SLOT(HAS_SHARED_MEMORY);
        return traits | HAS_ODD_MEMORY * is_odd;
    }
    for (unsigned i = 0; i < survey->count; i++) {
        if (survey->storages[i] == storage) {
            survey->form.traits |= (uint64_t)HAS_SHARED_MEMORY << survey->shifts[i];
            traits |= HAS_SHARED_MEMORY;
        }
    }
    survey->storages[survey->count] = storage;
    survey->shifts[survey->count++] = shift;
    return traits;
}

static inline unsigned survey_array(const Array *array)
{
    const Array *owner = array->base != NULL && Py_IS_TYPE(array->base, Py_TYPE(array)) ? (const Array *)array->base : array;
    return IS_OBJECT | HAS_RARE_MEMORY * (owner->base != NULL || !(array->flags & ARRAY_WRITEABLE));
}

/* In form.c. */
unsigned survey_other(Survey *survey, PyObject *value, unsigned shift);

static inline Py_ALWAYS_INLINE void survey_argument(Survey *survey, PyObject *value, Py_ssize_t index)
{
    PyTypeObject *type = Py_TYPE(value);
    unsigned shift = shift_of_slot(index), traits = 0;
    if (type == layout.plain_type || type == layout.parameter_type) {
        traits = survey_tensor(survey, FIELD(TensorImpl *, value, layout.tensor_impl), shift);
        traits |= MAY_BE_TEMPORARY * (index > 0 || Py_REFCNT(value) == 1);
    } else if ((PyObject *)type == layout.array_type) {
        traits = survey_array((const Array *)value);
    } else if (type != &PyLong_Type && type != &PyFloat_Type && type != &PyBool_Type && value != Py_None) {
        traits = survey_other(survey, value, shift);
    }
    survey->form.traits |= (uint64_t)traits << shift;
    survey->form.names_and_types = form_mix(survey->form.names_and_types, value == Py_True ? 1 : (uintptr_t)type);
}

void survey_keywords(Survey *survey, const Call *call);

static inline Py_ALWAYS_INLINE Form form_of(const Call *call)
{
    Survey survey;
    survey.form = (Form){0, 0};
    survey.count = 0;
    for (Py_ssize_t i = 0, count = call_positional_count(call); i < count; i++) {
        survey_argument(&survey, call_positional(call, i), i);
    }
    if (call->kwnames != NULL || call->kwargs != NULL) {
        survey_keywords(&survey, call);
    }
    return survey.form;
}

/* The traits of the selected arguments together, or -1 if the call has none of those. */
int form_traits(const Form *form, const Call *call, const Selector *selector);

#endif
