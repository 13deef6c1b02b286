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
/* A tile's blocks fit the first cache, and HELD vectors of sums fit the registers. */
enum { LANES = 8, VECTORS = BUCKETS / LANES, HELD = 4, TILE = 16 };

typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
/* A repetition's buckets modulo 2^32, and roughly in units of 2^16. Together they are exact. */
typedef struct {
    Words low[VECTORS];
    Ints high[VECTORS];
} Row;
typedef double Buckets[SIGNED + TERNARY][BUCKETS];

#if defined(__FAST_MATH__) || FLT_EVAL_METHOD != 0 || PY_BIG_ENDIAN
#error "the results would differ from NumPy's"
#endif

#if defined(__x86_64__) && defined(__GLIBC__)
#define WIDE __attribute__((target_clones("avx2", "default")))
#else
#define WIDE
#endif

/* A byte's four ternary entries have zeros on both sides, so that two bytes' join in a vector. */
static _Alignas(64) int32_t signs[256][8], ternary[256][16];

/* Each block lies twice in a row, so that a rotation is one load. A byte picks `width` entries. */
__attribute__((always_inline)) static inline void add_tile(Row *row, int32_t doubled[][2 * BUCKETS],
                                                           size_t blocks, const uint8_t *shifts,
                                                           const uint8_t *bytes, int width) {
    for (int first = 0; first < VECTORS; first += HELD) {
        Words low[HELD] = {0};
        Ints high[HELD] = {0};
        for (size_t block = 0; block < blocks; block++) {
            const Ints *rotated = (Ints *)(doubled[block] + shifts[block] % BUCKETS) + first;
            const uint8_t *picks = bytes + (block * VECTORS + first) * LANES / width;
            for (int k = 0; k < HELD; k++) {
                Ints entries = *(Ints *)signs[picks[k]], values = rotated[k];
                if (width < LANES) {
                    entries = *(Ints *)(ternary[picks[2 * k]] + 4);
                    entries |= *(Ints *)ternary[picks[2 * k + 1]];
                    values &= entries != 0;
                }
                Ints negative = entries >> 31, flipped = values ^ negative;
                low[k] += (Words)flipped - (Words)negative;
                high[k] += flipped >> 16;
            }
        }
        for (int k = 0; k < HELD; k++) {
            row->low[first + k] += low[k];
            row->high[first + k] += high[k];
        }
    }
}

/* For each repetition, `drawn` holds all blocks' shifts and then their entries. */
WIDE static void sketch_words(const char *words, size_t blocks, const uint8_t *drawn, char *out) {
    _Alignas(64) Row rows[SIGNED + TERNARY] = {0};
    _Alignas(64) int32_t doubled[TILE][2 * BUCKETS];
    for (size_t first = 0; first < blocks; first += TILE) {
        size_t count = blocks - first < TILE ? blocks - first : TILE, start = first * BUCKETS;
        for (size_t half = 0; half < 2 * count; half++)
            memcpy(doubled[half / 2] + half % 2 * BUCKETS, words + (first + half / 2) * 4 * BUCKETS,
                   4 * BUCKETS);
        const uint8_t *own = drawn;
        for (int row = 0; row < SIGNED; row++, own += PER_SIGNED * blocks)
            add_tile(rows + row, doubled, count, own + first, own + blocks + start / 8, 8);
        for (int row = SIGNED; row < SIGNED + TERNARY; row++, own += PER_TERNARY * blocks)
            add_tile(rows + row, doubled, count, own + first, own + blocks + start / 4, 4);
    }
    Buckets sums;
    for (int row = 0; row < SIGNED + TERNARY; row++)
        for (int j = 0; j < BUCKETS; j++) {
            /* Each of at most 2^14 blocks leaves up to 2^16 out of the rough sum. */
            int64_t rough = (int64_t)rows[row].high[j / LANES][j % LANES] * (1 << 16);
            sums[row][j] = rough + (rows[row].low[j / LANES][j % LANES] - (uint32_t)rough);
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
        for (int k = 0; k < 4; k++)
            ternary[byte][4 + k] = (signs[byte][k + 4] - signs[byte][k]) / 2;
    }
    return PyModule_Create(&module);
}
