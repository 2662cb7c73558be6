/* The Python module `_native`: it lists the usable instruction sets, and runs programs of jobs. */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <string.h>

#include "dispatch.h"
#include "thread_pool.h"

static struct isa usable[MAX_ISAS];
static int num_usable;

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    PyObject *list = PyList_New(num_usable);
    for (int i = 0; list && i < num_usable; i++) {
        PyObject *entry = Py_BuildValue("(si)", usable[i].name, usable[i].lanes);
        if (!entry || PyList_SetItem(list, i, entry)) Py_CLEAR(list);
    }
    return list;
}

static int append(PyObject *log, const void *data, size_t bytes) {
    Py_ssize_t used = PyByteArray_Size(log);
    if (PyByteArray_Resize(log, used + bytes)) return -1;
    memcpy(PyByteArray_AsString(log) + used, data, bytes);
    return 0;
}

static PyObject *run(PyObject *module, PyObject *arguments) {
    int isa, threads, status;
    const char *program;
    Py_ssize_t size;
    PyObject *log;
    if (!PyArg_ParseTuple(arguments, "iiy#O", &isa, &threads, &program, &size, &log)) return NULL;
    int64_t num_jobs = count_jobs(program, size);
    if (isa < 0 || isa >= num_usable || threads < 1 || threads > MAX_THREADS || num_jobs < 0) {
        PyErr_SetString(PyExc_ValueError, "The call does not fit the compiled kernels. Reinstall minivllm.");
        return NULL;
    }
    struct timing *timings = NULL;
    if (PyByteArray_Check(log) && !(timings = PyMem_Malloc(num_jobs * sizeof *timings))) return PyErr_NoMemory();
    Py_BEGIN_ALLOW_THREADS
    status = run_program(&usable[isa], threads, program, num_jobs, timings);
    Py_END_ALLOW_THREADS
    if (status) PyErr_SetString(PyExc_MemoryError, "The kernels could not get their threads or scratch memory.");
    else if (timings) status = append(log, timings, num_jobs * sizeof *timings);
    PyMem_Free(timings);
    return status ? NULL : Py_NewRef(Py_None);
}

static PyObject *last_num_tasks(PyObject *module, PyObject *unused) { return PyLong_FromLongLong(pool_last_count()); }

static PyObject *scratch_bytes(PyObject *module, PyObject *unused) { return PyLong_FromSize_t(pool_scratch_bytes()); }

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, "(name, lanes) of each usable set, newest first."},
    {"run", run, METH_VARARGS, "run(instruction set, threads, program, log or None)"},
    {"last_num_tasks", last_num_tasks, METH_NOARGS, "How many tasks the latest kernel's work was split into."},
    {"scratch_bytes", scratch_bytes, METH_NOARGS, "The scratch memory that all threads have used, and keep."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods};

PyMODINIT_FUNC PyInit__native(void) {
    num_usable = detect_isas(usable);
    return PyModule_Create(&definition);
}
