#include "site.h"

AddressMap sites;

static bool is_slot_named(PyObject *target, const char *name)
{
    return Py_IS_TYPE(target, &PyWrapperDescr_Type)
           && strcmp(((PyWrapperDescrObject *)target)->d_base->name, name) == 0
           && PyDescr_TYPE(target)->tp_as_mapping != NULL;
}

/* An object of an extension's own type that is called as a builtin is, through a field of its own. */
static AnyFunction *vectorcall_field(PyObject *target)
{
    PyTypeObject *type = Py_TYPE(target);
    bool may_be_bypassed = (type->tp_descr_get != NULL && !PyFunction_Check(target)) || PyType_Check(target);
    if (!PyType_HasFeature(type, Py_TPFLAGS_HAVE_VECTORCALL) || may_be_bypassed) {
        return NULL;
    }
    AnyFunction *field = (AnyFunction *)((char *)target + type->tp_vectorcall_offset);
    return *field == NULL ? NULL : field;
}

static bool locate(Site *site, PyObject *target)
{
    if (PyCFunction_Check(target)) {
        site->kind = SITE_BUILTIN;
        site->flags = ((PyCFunctionObject *)target)->m_ml->ml_flags;
        site->pointer = (AnyFunction *)&((PyCFunctionObject *)target)->vectorcall;
    } else if (Py_IS_TYPE(target, &PyMethodDescr_Type)) {
        PyMethodDef *method = ((PyMethodDescrObject *)target)->d_method;
        site->kind = SITE_METHOD;
        site->flags = method->ml_flags;
        site->pointer = (AnyFunction *)&method->ml_meth;
    } else if (Py_IS_TYPE(target, &PyGetSetDescr_Type)) {
        PyGetSetDef *property = ((PyGetSetDescrObject *)target)->d_getset;
        site->kind = SITE_SETTER;
        site->pointer = property->set == NULL ? NULL : (AnyFunction *)&property->set;
    } else if (is_slot_named(target, "__getitem__") || is_slot_named(target, "__setitem__")) {
        site->kind = is_slot_named(target, "__getitem__") ? SITE_GETITEM : SITE_SETITEM;
        site->pointer = (AnyFunction *)&((PyWrapperDescrObject *)target)->d_wrapped;
    } else {
        site->kind = SITE_BUILTIN;
        site->pointer = vectorcall_field(target);
    }
    return site->pointer != NULL;
}

Site *site_for(PyObject *target, PyObject *operation)
{
    Site *site = address_map_get(&sites, target);
    if (site != NULL) {
        return site;
    }
    Py_INCREF(operation);
    PyUnicode_InternInPlace(&operation);
    site = PyMem_RawCalloc(1, sizeof(Site));
    if (site == NULL) {
        PyErr_NoMemory();
    } else if (!locate(site, target)) {
        PyErr_Format(PyExc_TypeError, "%R cannot be hooked natively", target);
    } else if ((site->name = PyUnicode_AsUTF8(operation)) != NULL && address_map_put(&sites, target, NULL) == 0
               && site_assign_thunk(site) == 0) {
        site->entry = -1;
        site->operation = operation;
        site->target = Py_NewRef(target);
        address_slot(&sites, target)->value = site;
        return site;
    }
    Py_DECREF(operation);
    PyMem_RawFree(site);
    return NULL;
}

bool site_accepts(const Site *site, const Call *call, PyObject *args)
{
    if (site->kind == SITE_BUILTIN) {
        return true;
    }
    Py_ssize_t count = PyTuple_GET_SIZE(args);
    return count > 0 && !(site->flags & METH_FASTCALL) && PyObject_TypeCheck(PyTuple_GET_ITEM(args, 0), PyDescr_TYPE(site->target))
           && (site->flags & METH_VARARGS || count == call_positional_count(call));
}

static int swap_slot_in_family(PyTypeObject *type, SiteKind kind, AnyFunction from, AnyFunction to)
{
    PyMappingMethods *mapping = type->tp_as_mapping;
    if (mapping != NULL && kind == SITE_GETITEM && mapping->mp_subscript == (binaryfunc)from) {
        mapping->mp_subscript = (binaryfunc)to;
    } else if (mapping != NULL && kind == SITE_SETITEM && mapping->mp_ass_subscript == (objobjargproc)from) {
        mapping->mp_ass_subscript = (objobjargproc)to;
    }
    PyObject *subclasses = PyObject_CallMethod((PyObject *)&PyType_Type, "__subclasses__", "O", type);
    int status = subclasses == NULL ? -1 : 0;
    for (Py_ssize_t i = 0; status == 0 && i < PyList_GET_SIZE(subclasses); i++) {
        status = swap_slot_in_family((PyTypeObject *)PyList_GET_ITEM(subclasses, i), kind, from, to);
    }
    Py_XDECREF(subclasses);
    return status;
}

int site_set_patched(Site *site, bool patched)
{
    if (*site->pointer == site->original) { /* whoever patched before us may have restored it */
        site->patched = false;
    }
    /* If another library has patched over us, our thunk stays beneath theirs and only delegates. */
    if (site->patched == patched || (!patched && *site->pointer != site->thunk)) {
        return 0;
    }
    if (patched) {
        site->original = *site->pointer;
    }
    AnyFunction from = *site->pointer, to = patched ? site->thunk : site->original;
    *site->pointer = to;
    site->patched = patched;
    if (PyCFunction_Check(site->target) && !(site->flags & (METH_VARARGS | METH_COEXIST))) {
        /* A warm call site skips vectorcall unless the flags differ from those it expects. */
        ((PyCFunctionObject *)site->target)->m_ml->ml_flags = site->flags | (patched ? METH_COEXIST : 0);
    }
    if (site->kind == SITE_GETITEM || site->kind == SITE_SETITEM) {
        return swap_slot_in_family(PyDescr_TYPE(site->target), site->kind, from, to);
    }
    return 0;
}
