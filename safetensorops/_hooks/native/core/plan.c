/* A plan: the sites to patch for one set of rules. There are thousands, and a program calls few of them,
 * so Python is asked for a site's hook only at its first call. */
#include "site.h"

typedef struct {
    Site *site;
    PyObject *key; /* what `resolve` is given */
    Hook *hook;
} Entry;

typedef struct {
    PyObject_HEAD
    PyObject *resolve;
    Entry *entries;
    Py_ssize_t count, capacity;
} Plan;

static Plan *active;

static void attach(const Plan *plan, Py_ssize_t index)
{
    Site *site = plan->entries[index].site;
    site->entry = index;
    site->hook = plan->entries[index].hook;
    site->quiet_state = 0;
    memset(site->recent, 0, sizeof site->recent);
}

static int settle_site(Site *site)
{
    bool has_nothing_to_do = site->entry < 0 || (site->hook != NULL && Py_SIZE(site->hook) == 0);
    return site_set_patched(site, !has_nothing_to_do);
}

static int settle(const Plan *plan, Py_ssize_t start)
{
    for (Py_ssize_t i = start; plan != NULL && i < plan->count; i++) {
        if (settle_site(plan->entries[i].site) < 0) {
            return -1;
        }
    }
    return 0;
}

PyObject *plan_activate(PyObject *Py_UNUSED(module), PyObject *object)
{
    if (object != Py_None && !Py_IS_TYPE(object, &PlanType)) {
        return PyErr_Format(PyExc_TypeError, "activate takes a plan or None");
    }
    Plan *previous = active, *plan = object == Py_None ? NULL : (Plan *)object;
    active = (Plan *)Py_XNewRef((PyObject *)plan);
    for (Py_ssize_t i = 0; previous != NULL && i < previous->count; i++) {
        previous->entries[i].site->entry = -1;
        previous->entries[i].site->hook = NULL;
    }
    for (Py_ssize_t i = 0; plan != NULL && i < plan->count; i++) {
        attach(plan, i);
    }
    bool failed = settle(plan, 0) < 0 || settle(previous, 0) < 0;
    Py_XDECREF(previous);
    return failed ? NULL : Py_NewRef(Py_None);
}

int plan_resolve(Site *site)
{
    if (dispatch_is_paused()) {
        return 0;
    }
    Plan *plan = (Plan *)Py_NewRef(active); /* another thread may switch plans meanwhile */
    Py_ssize_t index = site->entry;
    PyObject *key = plan->entries[index].key;
    PyObject *hook = dispatch_unseen(site->operation, plan->resolve, &key, 1);
    int status = hook != NULL && Py_IS_TYPE(hook, &HookType) ? 0 : -1;
    if (status == 0 && plan->entries[index].hook == NULL) {
        plan->entries[index].hook = (Hook *)Py_NewRef(hook);
    } else if (status < 0 && hook != NULL) {
        PyErr_Format(PyExc_TypeError, "%R is no hook", hook);
    }
    Py_XDECREF(hook);
    bool is_overtaken = plan != active;
    if (status == 0 && !is_overtaken) {
        attach(plan, index);
        status = settle_site(site);
    }
    Py_DECREF(plan);
    return status == 0 && is_overtaken && site->hook == NULL && site->entry >= 0 ? plan_resolve(site) : status;
}

static PyObject *plan_add(PyObject *self, PyObject *args)
{
    Plan *plan = (Plan *)self;
    PyObject *target, *operation, *key, *hook = NULL;
    Site *site;
    if (!PyArg_ParseTuple(args, "OUO|O!", &target, &operation, &key, &HookType, &hook)
        || (site = site_for(target, operation)) == NULL) {
        return NULL;
    }
    if (plan->count == plan->capacity) {
        Entry *larger = PyMem_Realloc(plan->entries, (size_t)(2 * plan->capacity + 16) * sizeof(Entry));
        if (larger == NULL) {
            return PyErr_NoMemory();
        }
        plan->entries = larger;
        plan->capacity = 2 * plan->capacity + 16;
    }
    plan->entries[plan->count++] = (Entry){site, Py_NewRef(key), (Hook *)Py_XNewRef(hook)};
    if (plan == active) {
        attach(plan, plan->count - 1);
    }
    return plan == active && settle(plan, plan->count - 1) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *plan_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    PyObject *resolve;
    Plan *plan = PyArg_ParseTuple(args, "O", &resolve) ? (Plan *)type->tp_alloc(type, 0) : NULL;
    if (plan != NULL) {
        plan->resolve = Py_NewRef(resolve);
    }
    return (PyObject *)plan;
}

static void plan_dealloc(PyObject *self)
{
    Plan *plan = (Plan *)self;
    for (Py_ssize_t i = 0; i < plan->count; i++) {
        Py_DECREF(plan->entries[i].key);
        Py_XDECREF(plan->entries[i].hook);
    }
    PyMem_Free(plan->entries);
    Py_DECREF(plan->resolve);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef plan_methods[] = {
    {"add", plan_add, METH_VARARGS,
     "add(target, operation, key[, hook]). Without a hook, the first call gets one from resolve(key)."},
    {NULL, NULL, 0, NULL},
};

PyTypeObject PlanType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "safetensorops._hooks._core.Plan",
    .tp_doc = "Plan(resolve), inert until it is activated.",
    .tp_basicsize = sizeof(Plan),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = plan_new,
    .tp_dealloc = plan_dealloc,
    .tp_methods = plan_methods,
};
