/* Arithmetic modulo 2^127 - 1; field.py holds each function's twin in NumPy.
 * Each checks its buffers' lengths, and no branch or address depends on an element. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>

#if PY_BIG_ENDIAN
#error "the results would differ from NumPy's"
#endif

#if defined(__x86_64__) && defined(__GLIBC__)
#define WIDE __attribute__((target_clones("avx2", "default")))
#else
#define WIDE
#endif

/* With at most MOST_TERMS terms, no sum below overflows. */
enum { LIMBS = 8, LIMB_BITS = 16, ELEMENT = 16, CHOICES = 128, MOST_TERMS = 1 << 16 };

typedef unsigned __int128 Long;
typedef uint64_t Word __attribute__((aligned(1), may_alias));
typedef uint16_t Limbs __attribute__((vector_size(ELEMENT), aligned(1), may_alias));
typedef uint32_t Sums __attribute__((vector_size(2 * ELEMENT)));

/* Writes the least element that equals low + 2^64 high. Both are below 2^120. */
static inline void put(Word *out, Long low, Long high) {
    const Long prime = ((Long)1 << 127) - 1;
    high += low >> 64;
    Long value = ((high << 64 | (uint64_t)low) & prime) + (high >> 63);
    value = (value + ((value + 1) >> 127)) & prime;
    out[0] = (uint64_t)value;
    out[1] = (uint64_t)(value >> 64);
}

static inline void put_limbs(Word *out, const uint64_t limbs[LIMBS]) {
    Long halves[2] = {0};
    for (int k = 0; k < LIMBS; k++) halves[k / 4] += (Long)limbs[k] << k % 4 * LIMB_BITS;
    put(out, halves[0], halves[1]);
}

/* One row times one column, whose elements lie `step` words apart. 2^128 is 2. */
static void put_product(Word *out, const Word *row, const Word *column, size_t terms, size_t step) {
    Long low = 0, high = 0;
    for (size_t term = 0; term < terms; term++, row += 2, column += step) {
        Long least = (Long)row[0] * column[0], most = (Long)row[1] * column[1];
        Long one = (Long)row[0] * column[1], other = (Long)row[1] * column[0];
        low += (uint64_t)least + 2 * ((one >> 64) + (other >> 64) + (uint64_t)most);
        high += (least >> 64) + (uint64_t)one + (uint64_t)other + 2 * (most >> 64);
    }
    put(out, low, high);
}

/* A byte picks among eight elements, highest bit first. Each half of it looks up their sum. */
WIDE static void put_sums(Word *out, const uint8_t *choices, const Limbs *elements, size_t bytes) {
    Sums sums[CHOICES] = {0}, tables[2][16] = {0};
    for (size_t byte = 0; byte < bytes; byte++) {
        for (int bit = 0; bit < 8; bit++) {
            Sums element = __builtin_convertvector(elements[8 * byte + 7 - bit], Sums);
            Sums *table = tables[bit / 4];
            for (int k = 0; k < 1 << bit % 4; k++) table[k + (1 << bit % 4)] = table[k] + element;
        }
        for (int sum = 0; sum < CHOICES; sum++) {
            uint8_t picked = choices[sum * bytes + byte];
            sums[sum] += tables[0][picked % 16] + tables[1][picked / 16];
        }
    }
    for (int sum = 0; sum < CHOICES; sum++) {
        uint64_t limbs[LIMBS];
        for (int k = 0; k < LIMBS; k++) limbs[k] = sums[sum][k];
        put_limbs(out + 2 * sum, limbs);
    }
}

/* Whether a buffer is a whole number of rows of that many items, and if so how many rows. */
static Py_ssize_t rows_in(const Py_buffer *buffer, Py_ssize_t items, Py_ssize_t size) {
    int is_whole = items > 0 && buffer->len % size == 0 && buffer->len / size % items == 0;
    return is_whole ? buffer->len / size / items : -1;
}

static PyObject *done(int fitting, Py_buffer *buffers, int count) {
    for (int k = 0; k < count; k++) PyBuffer_Release(buffers + k);
    return fitting ? Py_BuildValue("") : PyErr_Format(PyExc_ValueError, "the buffers do not fit");
}

/* product(left, right, out, terms, columns): the rows of `left` are shared out evenly among the
 * matrices in `right`. */
static PyObject *product(PyObject *module, PyObject *arguments) {
    Py_buffer all[3], *left = all, *right = all + 1, *out = all + 2;
    Py_ssize_t terms, columns;
    if (!PyArg_ParseTuple(arguments, "y*y*w*nn", left, right, out, &terms, &columns)) return NULL;
    if (terms < 1 || terms > MOST_TERMS) return done(0, all, 3);
    Py_ssize_t rows = rows_in(left, terms, ELEMENT);
    Py_ssize_t matrices = rows_in(right, columns, terms * ELEMENT);
    if (rows < 0 || matrices < 1 || rows % matrices || rows_in(out, columns, ELEMENT) != rows)
        return done(0, all, 3);
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t row = 0; row < rows; row++) {
        const Word *matrix = (Word *)right->buf + row / (rows / matrices) * terms * columns * 2;
        for (Py_ssize_t column = 0; column < columns; column++)
            put_product((Word *)out->buf + (row * columns + column) * 2,
                        (Word *)left->buf + row * terms * 2, matrix + column * 2, terms,
                        columns * 2);
    }
    Py_END_ALLOW_THREADS
    return done(1, all, 3);
}

/* sums(choices, elements, out): for each row of elements, a sum for each row of choices. */
static PyObject *sums(PyObject *module, PyObject *arguments) {
    Py_buffer all[3], *choices = all, *elements = all + 1, *out = all + 2;
    if (!PyArg_ParseTuple(arguments, "y*y*w*", choices, elements, out)) return NULL;
    Py_ssize_t bytes = rows_in(choices, CHOICES, 1), rows = rows_in(elements, 8 * bytes, ELEMENT);
    if (8 * bytes > MOST_TERMS || rows < 0 || rows_in(out, CHOICES, ELEMENT) != rows)
        return done(0, all, 3);
    for (Py_ssize_t row = 0; row < rows; row++)
        put_sums((Word *)out->buf + row * CHOICES * 2, choices->buf,
                 (Limbs *)elements->buf + row * 8 * bytes, bytes);
    return done(1, all, 3);
}

/* reduce(limbs, out): `limbs` holds each element's first limb as 64 bits, then each one's second. */
static PyObject *reduce(PyObject *module, PyObject *arguments) {
    Py_buffer all[2], *grown = all, *out = all + 1;
    if (!PyArg_ParseTuple(arguments, "y*w*", grown, out)) return NULL;
    Py_ssize_t count = rows_in(grown, LIMBS, sizeof(Word));
    if (count < 0 || rows_in(out, 1, ELEMENT) != count) return done(0, all, 2);
    for (Py_ssize_t at = 0; at < count; at++) {
        uint64_t limbs[LIMBS];
        for (int k = 0; k < LIMBS; k++) limbs[k] = ((Word *)grown->buf)[k * count + at];
        put_limbs((Word *)out->buf + at * 2, limbs);
    }
    return done(1, all, 2);
}

static PyMethodDef methods[] = {{"product", product, METH_VARARGS},
                                {"sums", sums, METH_VARARGS},
                                {"reduce", reduce, METH_VARARGS},
                                {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_field", NULL, 0, methods};

PyMODINIT_FUNC PyInit__field(void) { return PyModule_Create(&module); }
