/* The two loops that NumPy does slowly; sketch.py and fixed_point.py hold their twins.
 * Each checks its buffers' lengths, and no branch or address depends on a value of an update. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <float.h>
#include <stdint.h>
#include <string.h>

enum { BUCKETS = 64, SIGNED = 6, TERNARY = 2, MAX_WORDS = 1 << 20 };
/* The bytes that a repetition draws for one block: its shift, and its entries. */
enum { PER_SIGNED = 1 + BUCKETS / 8, PER_TERNARY = 1 + BUCKETS / 4 };

typedef double Buckets[SIGNED + TERNARY][BUCKETS];

#if defined(__FAST_MATH__) || FLT_EVAL_METHOD != 0 || PY_BIG_ENDIAN
#error "the results would differ from NumPy's"
#endif

#if defined(__x86_64__) && defined(__GLIBC__)
#define WIDE __attribute__((target_clones("avx2", "default")))
#else
#define WIDE
#endif

static _Alignas(64) double signs[256][8], ternary[256][4];

/* `drawn` holds one repetition's shifts, and then its entries. */
static inline void add_block(double *restrict sums, const double *restrict doubled,
                             const double *restrict table, int width, const uint8_t *drawn,
                             size_t block, size_t blocks) {
    const double *rotated = doubled + drawn[block] % BUCKETS;
    const uint8_t *bytes = drawn + blocks + block * (BUCKETS / width);
    for (int start = 0; start < BUCKETS; start += width) {
        const double *entries = table + width * *bytes++;
#pragma GCC unroll 1 /* so that this is the loop that becomes vector code */
        for (int k = 0; k < width; k++) sums[start + k] += rotated[start + k] * entries[k];
    }
}

/* A bucket stays within 2^45, so its sum in doubles is exact. */
WIDE static void sketch_words(const char *words, size_t blocks, const uint8_t *drawn, char *out) {
    _Alignas(64) Buckets sums = {{0}};
    for (size_t block = 0; block < blocks; block++) {
        int32_t values[BUCKETS];
        double doubled[2 * BUCKETS];
        memcpy(values, words + block * sizeof values, sizeof values);
        for (int j = 0; j < BUCKETS; j++) doubled[j] = doubled[BUCKETS + j] = values[j];
        const uint8_t *own = drawn;
        for (int row = 0; row < SIGNED; row++, own += PER_SIGNED * blocks)
            add_block(sums[row], doubled, (double *)signs, 8, own, block, blocks);
        for (int row = SIGNED; row < SIGNED + TERNARY; row++, own += PER_TERNARY * blocks)
            add_block(sums[row], doubled, (double *)ternary, 4, own, block, blocks);
    }
    memcpy(out, sums, sizeof sums);
}

/* Adding 1.5 * 2^52 rounds to the nearest even integer, and leaves it in the low bits. */
#define SCALE(name, type)                                                               \
    WIDE static void name(const char *values, size_t count, double factor, char *out) { \
        for (size_t i = 0; i < count; i++) {                                            \
            type value;                                                                 \
            uint64_t bits;                                                              \
            memcpy(&value, values + i * sizeof value, sizeof value);                    \
            double rounded = value * factor + 0x1.8p52;                                 \
            memcpy(&bits, &rounded, sizeof bits);                                       \
            uint32_t word = (uint32_t)bits;                                             \
            memcpy(out + i * sizeof word, &word, sizeof word);                          \
        }                                                                               \
    }
SCALE(scale_floats, float)
SCALE(scale_doubles, double)

static PyObject *done(int fitting) {
    return fitting ? Py_BuildValue("") : PyErr_Format(PyExc_ValueError, "the buffers do not fit");
}

static PyObject *sketch(PyObject *module, PyObject *arguments) {
    Py_buffer words, drawn, out;
    if (!PyArg_ParseTuple(arguments, "y*y*w*", &words, &drawn, &out)) return NULL;
    Py_ssize_t blocks = words.len / (4 * BUCKETS);
    int fitting = words.len == blocks * 4 * BUCKETS && words.len <= 4 * MAX_WORDS &&
                  drawn.len == blocks * (SIGNED * PER_SIGNED + TERNARY * PER_TERNARY) &&
                  out.len == sizeof(Buckets);
    Py_BEGIN_ALLOW_THREADS
    if (fitting) sketch_words(words.buf, blocks, drawn.buf, out.buf);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&words);
    PyBuffer_Release(&drawn);
    PyBuffer_Release(&out);
    return done(fitting);
}

static PyObject *scale(PyObject *module, PyObject *arguments) {
    Py_buffer values, out;
    double factor;
    if (!PyArg_ParseTuple(arguments, "y*dw*", &values, &factor, &out)) return NULL;
    int fitting = out.len % 4 == 0 && (values.len == out.len || values.len - out.len == out.len);
    Py_BEGIN_ALLOW_THREADS
    if (fitting && values.len == out.len) scale_floats(values.buf, out.len / 4, factor, out.buf);
    else if (fitting) scale_doubles(values.buf, out.len / 4, factor, out.buf);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&values);
    PyBuffer_Release(&out);
    return done(fitting);
}

static PyMethodDef methods[] = {
    {"sketch", sketch, METH_VARARGS}, {"scale", scale, METH_VARARGS}, {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_kernels", NULL, 0, methods};

PyMODINIT_FUNC PyInit__kernels(void) {
    for (int byte = 0; byte < 256; byte++) {
        for (int k = 0; k < 8; k++) signs[byte][k] = 1 - 2 * (byte >> (7 - k) & 1);
        for (int k = 0; k < 4; k++) ternary[byte][k] = (signs[byte][k + 4] - signs[byte][k]) / 2;
    }
    return PyModule_Create(&module);
}
