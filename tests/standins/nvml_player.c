/* A libnvidia-ml.so.1 that gives a real card's recorded replies. It exports the FUNCTIONS that the
 * card's driver did, and hands each call to `answer` in the file PLAYER, nvml_player.py. That runs in
 * the caller's own Python, whose few functions are declared here so that no headers are needed.
 */
#include <pthread.h>
#include <stdlib.h>

#define Py_eval_input 258
int PyGILState_Ensure(void);
void PyGILState_Release(int state), PyErr_Print(void), Py_DecRef(void *object);
void *PyDict_New(void), *PyObject_CallFunction(void *function, const char *format, ...);
void *PyRun_StringFlags(const char *source, int start, void *globals, void *locals, void *flags);
long PyLong_AsLong(void *object);

typedef unsigned long long Word;
static void *answer;

static void *checked(void *result) {
    if (!result) PyErr_Print(), abort();
    return result;
}

static void load(void) {
    int state = PyGILState_Ensure();
    void *names = PyDict_New();
    answer = checked(PyRun_StringFlags("__import__('runpy').run_path('" PLAYER "')['Player']().answer", Py_eval_input, names, names, NULL));
    PyGILState_Release(state);
}

static int forward(const char *name, Word a, Word b, Word c, Word d, Word e, Word f) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    int state = PyGILState_Ensure();
    void *result = checked(PyObject_CallFunction(answer, "sKKKKKK", name, a, b, c, d, e, f));
    int code = PyLong_AsLong(result);
    Py_DecRef(result);
    PyGILState_Release(state);
    return code;
}

/* Every argument of NVML's is an integer or a pointer, and so comes in a register. */
#define F(name) int name(Word a, Word b, Word c, Word d, Word e, Word f) { return forward(#name, a, b, c, d, e, f); }
FUNCTIONS
