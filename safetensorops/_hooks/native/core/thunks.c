/* The functions that stand in for torch's, one per calling convention, and the way back. */
#include "progress.h"
#include "site.h"

#ifdef _MSC_VER
#define NOT_INLINED __declspec(noinline)
#else
#define NOT_INLINED __attribute__((noinline))
#endif

static PyObject *call_varargs_builtin(PyObject *builtin, const Call *call)
{
    PyObject *args = call_pack_positionals(call), *kwargs = NULL, *result = NULL;
    if (args != NULL && (!call_has_keywords(call) || (kwargs = call_pack_keywords(call)) != NULL)) {
        ternaryfunc function = (ternaryfunc)(AnyFunction)PyCFunction_GET_FUNCTION(builtin);
        result = PyCFunction_GET_FLAGS(builtin) & METH_KEYWORDS /* else tp_call must reject any keywords */
                     ? function(PyCFunction_GET_SELF(builtin), args, kwargs)
                     : Py_TYPE(builtin)->tp_call(builtin, args, kwargs);
    }
    Py_XDECREF(args);
    Py_XDECREF(kwargs);
    return result;
}

/* Turn replaced keywords, which come as a dict, back into the vector convention. */
static PyObject *call_vector_with_dict(const Site *site, const Call *call)
{
    PyObject *names = PySequence_Tuple(call->kwargs);
    PyObject *values = names == NULL ? NULL : PyDict_Values(call->kwargs);
    PyObject *result = NULL;
    if (values != NULL && PyList_SetSlice(values, 0, 0, call->tuple) == 0) {
        result = ((vectorcallfunc)site->original)(site->target, PySequence_Fast_ITEMS(values),
                                                  (size_t)call->count, names);
    }
    Py_XDECREF(names);
    Py_XDECREF(values);
    return result;
}

static PyObject *call_builtin(const Site *site, const Call *call)
{
    if (site->original == NULL) {
        return call_varargs_builtin(site->target, call);
    }
    if (call->kwargs != NULL && call_has_keywords(call)) {
        return call_vector_with_dict(site, call);
    }
    return ((vectorcallfunc)site->original)(site->target, call->items, (size_t)call->count, call->kwnames);
}

static PyObject *item_or_null(const Call *call, Py_ssize_t index)
{
    return index < call->count ? call->items[index] : NULL;
}

typedef PyObject *(*FastMethod)(PyObject *, PyObject *const *, Py_ssize_t);
typedef PyObject *(*FastMethodWithKeywords)(PyObject *, PyObject *const *, Py_ssize_t, PyObject *);

static PyObject *call_fast_method(const Site *site, const Call *call)
{
    if (site->flags & METH_METHOD) {
        return ((PyCMethod)site->original)(call->self, PyDescr_TYPE(site->target), call->items, call->count,
                                           call->kwnames);
    }
    return site->flags & METH_KEYWORDS
               ? ((FastMethodWithKeywords)site->original)(call->self, call->items, call->count, call->kwnames)
               : ((FastMethod)site->original)(call->self, call->items, call->count);
}

static inline PyObject *call_original(const Site *site, const Call *call)
{
    int status;
    switch (site->kind) {
    case SITE_BUILTIN:
        return call_builtin(site, call);
    case SITE_SETTER:
        status = ((setter)site->original)(call->self, item_or_null(call, 0),
                                          ((PyGetSetDescrObject *)site->target)->d_getset->closure);
        return status < 0 ? NULL : Py_NewRef(Py_None);
    case SITE_SETITEM:
        status = ((objobjargproc)site->original)(call->self, call->items[0], item_or_null(call, 1));
        return status < 0 ? NULL : Py_NewRef(Py_None);
    default:
        if (site->flags & METH_FASTCALL) {
            return call_fast_method(site, call);
        }
        if (site->flags & METH_KEYWORDS) {
            return ((ternaryfunc)site->original)(call->self, call->tuple, call->kwargs);
        }
        return ((binaryfunc)site->original)(call->self,
                                            site->flags & METH_VARARGS ? call->tuple : item_or_null(call, 0));
    }
}

static inline Py_ALWAYS_INLINE PyObject *call_in_progress(const Site *site, const Call *call)
{
    Progress *progress = progress_of_this_thread();
    CallInProgress outer = progress->current;
    progress->current = (CallInProgress){site, call};
    PyObject *result = call_original(site, call);
    progress->current = outer;
    progress->ended += outer.site == NULL && progress->handled == NULL;
    return result;
}

PyObject *site_call_original(const Site *site, const Call *call)
{
    return call_in_progress(site, call);
}

static PyObject *handle(const Site *site, uint64_t fired, const Call *call)
{
    Progress *progress = progress_of_this_thread();
    const Site *outer = progress->handled;
    progress->handled = outer != NULL ? outer : site;
    PyObject *result = dispatch(site, fired, call);
    progress->handled = outer;
    progress->ended += outer == NULL && progress->current.site == NULL;
    return result;
}

static NOT_INLINED PyObject *try_triggers(const Site *site, uint64_t armed, const Call *call)
{
    uint64_t fired = site->hook == NULL ? 0 : hook_fired(site->hook, armed, call);
    return fired == 0 ? site_call_original(site, call) : handle(site, fired, call);
}

static NOT_INLINED PyObject *consult_hook(Site *site, const Call *call)
{
    if (site->hook == NULL && site->entry >= 0 && plan_resolve(site) < 0) {
        return NULL;
    }
    if (site->hook == NULL) {
        return site_call_original(site, call);
    }
    Armed armed = hook_armed(site->hook, call, form_of(call));
    if (armed.is_quiet) {
        site->quiet_state = address_sets_state;
    }
    memmove(site->recent + 1, site->recent, sizeof site->recent - sizeof *site->recent);
    site->recent[0].key = armed.key;
    site->recent[0].handlers = armed.handlers;
    return try_triggers(site, armed.handlers, call);
}

/* All that most calls pay. An operator pushes our code and data out of the caches, so the hook is not even loaded. */
static NOT_INLINED PyObject *enter(Site *site, const Call *call)
{
    if (call->kwnames != NULL || call->kwargs != NULL || site->quiet_state != address_sets_state) {
        uint64_t key = armed_key(form_of(call));
        int index = 0;
        while (site->recent[index].key != key) {
            if (++index == RECENT_FORMS) {
                return consult_hook(site, call);
            }
        }
        if (site->recent[index].handlers != 0) {
            return try_triggers(site, site->recent[index].handlers, call);
        }
    }
    return call_in_progress(site, call);
}

static PyObject *enter_builtin(PyObject *builtin, PyObject *const *args, size_t nargsf, PyObject *kwnames)
{
    Call call = {.items = args, .count = PyVectorcall_NARGS(nargsf), .kwnames = kwnames};
    return enter(site_of_builtin(builtin), &call);
}

/* The pools' thunks jump here, and would each have a copy if these were inlined. */
static NOT_INLINED PyObject *enter_ternary(Site *site, PyObject *self, PyObject *args, PyObject *kwargs)
{
    Call call = call_from_tuple(self, args, kwargs);
    return enter(site, &call);
}

static NOT_INLINED PyObject *enter_binary(Site *site, PyObject *self, PyObject *argument)
{
    Call call = site->flags & METH_VARARGS ? call_from_tuple(self, argument, NULL)
                                           : (Call){.self = self, .items = &argument, .count = argument != NULL};
    return enter(site, &call);
}

static PyObject *enter_fast(Site *site, PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *kwnames)
{
    Call call = {.self = self, .items = args, .count = count, .kwnames = kwnames};
    return enter(site, &call);
}

/* The last of `items` is NULL in a deletion. */
static int enter_assignment(Site *site, PyObject *self, PyObject *const *items, Py_ssize_t count)
{
    Call call = {.self = self, .items = items, .count = count - (items[count - 1] == NULL)};
    PyObject *result = enter(site, &call);
    Py_XDECREF(result);
    return result == NULL ? -1 : 0;
}

/* Only a builtin tells its callee who it is. Every other site needs a function of its own, so pools
 * of them are generated here, numbered in octal. */
#define TIMES_8(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define TIMES_64(X, n) \
    TIMES_8(X, n##0) TIMES_8(X, n##1) TIMES_8(X, n##2) TIMES_8(X, n##3) \
    TIMES_8(X, n##4) TIMES_8(X, n##5) TIMES_8(X, n##6) TIMES_8(X, n##7)
#define TIMES_512(X, n) \
    TIMES_64(X, n##0) TIMES_64(X, n##1) TIMES_64(X, n##2) TIMES_64(X, n##3) \
    TIMES_64(X, n##4) TIMES_64(X, n##5) TIMES_64(X, n##6) TIMES_64(X, n##7)
#define LARGE_POOL(X) TIMES_512(X, 00) TIMES_512(X, 01)
#define SMALL_POOL(X) TIMES_8(X, 0)

enum { LARGE = 1024, SMALL = 8 };

static Site *ternary_sites[LARGE], *binary_sites[LARGE], *setter_sites[SMALL], *setitem_sites[SMALL];
static Site *fast_sites[SMALL], *keyword_sites[SMALL], *class_sites[SMALL];

#define DEFINE_METHODS(n) \
    static PyObject *ternary_##n(PyObject *self, PyObject *args, PyObject *kwargs) \
    { return enter_ternary(ternary_sites[n], self, args, kwargs); } \
    static PyObject *binary_##n(PyObject *self, PyObject *argument) \
    { return enter_binary(binary_sites[n], self, argument); }
#define DEFINE_ASSIGNMENTS(n) \
    static int setter_##n(PyObject *self, PyObject *value, void *Py_UNUSED(closure)) \
    { return enter_assignment(setter_sites[n], self, &value, 1); } \
    static int setitem_##n(PyObject *self, PyObject *key, PyObject *value) \
    { return enter_assignment(setitem_sites[n], self, (PyObject *[]){key, value}, 2); }
#define DEFINE_FAST_METHODS(n) \
    static PyObject *fast_##n(PyObject *self, PyObject *const *args, Py_ssize_t count) \
    { return enter_fast(fast_sites[n], self, args, count, NULL); } \
    static PyObject *keyword_##n(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *kwnames) \
    { return enter_fast(keyword_sites[n], self, args, count, kwnames); } \
    static PyObject *class_##n(PyObject *self, PyTypeObject *Py_UNUSED(owner), PyObject *const *args, size_t nargsf, \
                               PyObject *kwnames) \
    { return enter_fast(class_sites[n], self, args, PyVectorcall_NARGS(nargsf), kwnames); }
LARGE_POOL(DEFINE_METHODS)
SMALL_POOL(DEFINE_FAST_METHODS)
SMALL_POOL(DEFINE_ASSIGNMENTS)

#define TERNARY(n) (AnyFunction)ternary_##n,
#define BINARY(n) (AnyFunction)binary_##n,
#define SETTER(n) (AnyFunction)setter_##n,
#define SETITEM(n) (AnyFunction)setitem_##n,
#define FAST(n) (AnyFunction)fast_##n,
#define KEYWORD(n) (AnyFunction)keyword_##n,
#define CLASS(n) (AnyFunction)class_##n,
static const AnyFunction fast_thunks[] = {SMALL_POOL(FAST)}, keyword_thunks[] = {SMALL_POOL(KEYWORD)},
                         class_thunks[] = {SMALL_POOL(CLASS)};
static const AnyFunction ternary_thunks[] = {LARGE_POOL(TERNARY)}, binary_thunks[] = {LARGE_POOL(BINARY)},
                         setter_thunks[] = {SMALL_POOL(SETTER)}, setitem_thunks[] = {SMALL_POOL(SETITEM)};

typedef struct {
    Site **sites;
    const AnyFunction *thunks;
    size_t size, used;
} Pool;

static Pool ternaries = {ternary_sites, ternary_thunks, LARGE, 0},
            binaries = {binary_sites, binary_thunks, LARGE, 0},
            setters = {setter_sites, setter_thunks, SMALL, 0},
            setitems = {setitem_sites, setitem_thunks, SMALL, 0},
            fast_methods = {fast_sites, fast_thunks, SMALL, 0},
            keyword_methods = {keyword_sites, keyword_thunks, SMALL, 0},
            class_methods = {class_sites, class_thunks, SMALL, 0};

int site_assign_thunk(Site *site)
{
    if (site->kind == SITE_BUILTIN) {
        site->thunk = (AnyFunction)enter_builtin;
        return 0;
    }
    Pool *pool = site->kind == SITE_SETTER     ? &setters
                 : site->kind == SITE_SETITEM  ? &setitems
                 : site->flags & METH_METHOD   ? &class_methods
                 : site->flags & METH_FASTCALL ? (site->flags & METH_KEYWORDS ? &keyword_methods : &fast_methods)
                 : site->flags & METH_KEYWORDS ? &ternaries
                                               : &binaries;
    if (pool->used == pool->size) {
        PyErr_SetString(PyExc_OverflowError, "too many hooked methods");
        return -1;
    }
    pool->sites[pool->used] = site;
    site->thunk = pool->thunks[pool->used++];
    return 0;
}

static PyObject *relay(PyObject *callable, PyObject *const *args, Py_ssize_t count, PyObject *kwnames)
{
    return PyObject_Vectorcall(callable, args, (size_t)count, kwnames);
}

PyObject *thunks_relay(PyObject *Py_UNUSED(module), PyObject *callable)
{
    static PyMethodDef definition = {"relay", (PyCFunction)(AnyFunction)relay,
                                     METH_FASTCALL | METH_KEYWORDS | METH_COEXIST, NULL};
    return PyCFunction_New(&definition, callable);
}
