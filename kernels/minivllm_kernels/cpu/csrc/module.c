/* The Python face of the kernels: which instruction sets this processor has, and one call. */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <string.h>
#include <time.h>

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

/* Times are those of Python's time.perf_counter. */
struct timing {
    double kernel, launched, start, end;
};

static double now(void) {
    struct timespec time;
#ifdef __APPLE__
    clock_gettime(CLOCK_UPTIME_RAW, &time);
#else
    clock_gettime(CLOCK_MONOTONIC, &time);
#endif
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static int append(PyObject *log, const void *data, size_t bytes) {
    Py_ssize_t used = PyByteArray_Size(log);
    if (PyByteArray_Resize(log, used + bytes)) return -1;
    memcpy(PyByteArray_AsString(log) + used, data, bytes);
    return 0;
}

static PyObject *run(PyObject *module, PyObject *arguments) {
    int isa, threads, kernel, status;
    const char *packed;
    Py_ssize_t size;
    PyObject *log;
    if (!PyArg_ParseTuple(arguments, "iiiy#O", &isa, &threads, &kernel, &packed, &size, &log)) return NULL;
    if (isa < 0 || isa >= usable_count || threads < 1 || threads > MAX_THREADS || kernel < 0 ||
        kernel >= KERNEL_COUNT || (size_t)size != job_bytes[kernel]) {
        PyErr_SetString(PyExc_ValueError, "The call does not fit the compiled kernels. Reinstall minivllm.");
        return NULL;
    }
    int timed = PyByteArray_Check(log);
    struct timing timing = {kernel};
    union job job;
    memcpy(&job, packed, size);
    Py_BEGIN_ALLOW_THREADS
    if (timed) timing.launched = timing.start = now();
    status = usable[isa]->kernels[kernel](&job, threads);
    if (timed) timing.end = now();
    Py_END_ALLOW_THREADS
    if (status) {
        PyErr_SetString(PyExc_MemoryError, "The kernels could not get their threads or scratch memory.");
        return NULL;
    }
    if (timed && append(log, &timing, sizeof timing)) return NULL;
    return Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, "(name, lanes) of each usable set, fastest first."},
    {"run", run, METH_VARARGS, "run(instruction set, threads, kernel, packed job, log or None)"},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods};

PyMODINIT_FUNC PyInit__native(void) {
    find_usable();
    return PyModule_Create(&definition);
}
