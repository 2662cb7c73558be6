/* The Python face of the kernels: which instruction sets this processor has, and one call. */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <string.h>

#include "jobs.h"
#include "pool.h"

static const struct isa *usable[3]; /* Fastest first. */
static int usable_count;

static void find_usable(void) {
    usable_count = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        usable[usable_count++] = &isa_avx512;
    /* Every processor with these two has F16C, which not every compiler can ask about. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        usable[usable_count++] = &isa_avx2;
#endif
    usable[usable_count++] = &isa_portable;
}

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    PyObject *list = PyList_New(usable_count);
    for (int i = 0; list && i < usable_count; i++) {
        PyObject *entry = Py_BuildValue("(si)", usable[i]->name, usable[i]->lanes);
        if (!entry || PyList_SetItem(list, i, entry)) Py_CLEAR(list);
    }
    return list;
}

union job {
    struct embed_job embed;
    struct matmul_job matmul;
    struct norm_job norm;
    struct rope_job rope;
    struct attention_job attention;
    struct logits_job logits;
    struct probe_job probe;
};

static const size_t job_bytes[KERNEL_COUNT] = {
    [EMBED] = sizeof(struct embed_job),         [MATMUL] = sizeof(struct matmul_job),
    [ADD_NORM] = sizeof(struct norm_job),       [ROPE_CACHE] = sizeof(struct rope_job),
    [ATTENTION] = sizeof(struct attention_job), [LOG_SOFTMAX] = sizeof(struct logits_job),
    [SAMPLE] = sizeof(struct logits_job),       [STREAM] = sizeof(struct probe_job),
    [MULTIPLY] = sizeof(struct probe_job),
};

static PyObject *run(PyObject *module, PyObject *arguments) {
    int isa, threads, kernel, status;
    const char *packed;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "iiiy#", &isa, &threads, &kernel, &packed, &size)) return NULL;
    if (isa < 0 || isa >= usable_count || threads < 1 || threads > MAX_THREADS || kernel < 0 ||
        kernel >= KERNEL_COUNT || (size_t)size != job_bytes[kernel]) {
        PyErr_SetString(PyExc_ValueError, "The call does not fit the compiled kernels. Reinstall minivllm.");
        return NULL;
    }
    union job job;
    memcpy(&job, packed, size);
    Py_BEGIN_ALLOW_THREADS
    status = usable[isa]->kernels[kernel](&job, threads);
    Py_END_ALLOW_THREADS
    if (status) {
        PyErr_SetString(PyExc_MemoryError, "The kernels could not get their threads or scratch memory.");
        return NULL;
    }
    return Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, "(name, lanes) of each usable set, fastest first."},
    {"run", run, METH_VARARGS, "run(instruction set, threads, kernel, packed job)"},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods};

PyMODINIT_FUNC PyInit__native(void) {
    find_usable();
    return PyModule_Create(&definition);
}
