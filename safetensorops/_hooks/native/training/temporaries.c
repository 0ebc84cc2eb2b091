#include "temporaries.h"

#include "callers.h"

/* A storage is counted as a tensor is: both begin with the same base class. */
static inline int64_t storage_use_count(const StorageImpl *storage)
{
    return FIELD(uint32_t, storage, layout.use_count);
}

/* Whether only the interpreter's stack holds it. From 3.14 on the stack may borrow a variable's reference. */
static inline bool is_temporary(PyObject *object)
{
#if PY_VERSION_HEX >= 0x030E0000
    return PyUnstable_Object_IsUniqueReferencedTemporary(object);
#else
    return Py_REFCNT(object) == 1;
#endif
}

/* How many own the memory of a plain tensor that C++ does not hold. 0 for any other, or if the memory is not torch's. */
static inline int64_t owners_of_memory(PyObject *object)
{
    const TensorImpl *tensor = Py_IS_TYPE(object, layout.plain_type) ? strided_tensor(object) : NULL;
    if (tensor == NULL || tensor_use_count(tensor) != 1) {
        return 0;
    }
    const StorageImpl *storage = tensor_storage(tensor);
    return storage_is_resizable(storage) && storage_data(storage) != NULL ? storage_use_count(storage) : 0;
}

bool writes_temporary(const Trigger *trigger, const Call *call)
{
    PyObject *target = call_first(call, &trigger->first);
    int64_t owners = target != NULL && is_temporary(target) ? owners_of_memory(target) : 0;
    /* A view has autograd's metadata, which `.data` lacks. */
    bool may_be_view = owners == 2 && FIELD(void *, tensor_impl(target), layout.autograd_meta) != NULL;
    return (owners == 1 || may_be_view) && PyTuple_Check(trigger->subject) && PyTuple_GET_SIZE(trigger->subject) == 2
           && !is_place_cleared(PyTuple_GET_ITEM(trigger->subject, may_be_view));
}

bool temporary_base(const Trigger *trigger, const Call *call)
{
    PyObject *base = call_first(call, &trigger->first), *view = call_first(call, &trigger->second);
    return PY_VERSION_HEX < 0x030E0000 && base != NULL && view != NULL && is_temporary(view)
           && owners_of_memory(view) == 2 && Py_IS_TYPE(base, layout.plain_type) && Py_REFCNT(base) == 1 + trigger->low
           && storage_behind(base) == storage_behind(view) && tensor_use_count(tensor_impl(base)) == 2;
}

/* Only in these releases does a call hand its argument's reference over to the callee, neither adding nor lending one. */
bool initialises_temporary(const Trigger *trigger, const Call *call)
{
#if PY_VERSION_HEX >= 0x030B0000 && PY_VERSION_HEX < 0x030E0000
    PyObject *target = call_first(call, &trigger->first);
    if (target == NULL || owners_of_memory(target) != 1) {
        return false;
    }
    Py_ssize_t holders = 1;
    PyFrameObject *frame = PyEval_GetFrame();
    for (; frame != NULL && code_run_by(frame)->co_filename == trigger->subject; frame = frame_above(frame)) {
        holders++;
    }
    return holders > 1 && Py_REFCNT(target) == holders;
#else
    return (void)trigger, (void)call, false;
#endif
}

static bool storage_is_shared(const void *Py_UNUSED(context), PyObject *item)
{
    const TensorImpl *tensor = strided_tensor(item);
    return tensor != NULL && storage_use_count(tensor_storage(tensor)) > 1;
}

bool shares_storage(const Trigger *trigger, const Call *call)
{
    return any_operand(call, &trigger->first, storage_is_shared, NULL)
           && (trigger->subject == Py_None || !is_place_cleared(trigger->subject));
}

static PyObject *storage_key(PyObject *Py_UNUSED(module), PyObject *object)
{
    return PyLong_FromVoidPtr((void *)storage_behind(object));
}

PyMethodDef temporary_functions[] = {
    {"storage_key", storage_key, METH_O, "The address of a tensor's storage, or 0."},
    {NULL, NULL, 0, NULL},
};
