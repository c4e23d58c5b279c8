/* Rows times a matrix. Floats are read where the model holds them; integers are a packed copy. */
#include <math.h>

#include "engine.h"

enum {
    DEPTH = 1024, /* inputs in one pass, so that a few outputs' weights stay in the first cache */
    LINE = 64,    /* bytes */
};

/* One vector of inputs for a tile. With a `count` below LANES, it is the last. */
INLINE void float_turn(const int rows, const int narrow, Floats sums[][4], const char *weights[4],
                       const float *inputs, int64_t stride, int64_t k, int64_t count) {
    Floats x[FLOAT_ROWS];
    UNROLLED(int i = 0; i < rows; i++) x[i] = load_some(inputs + i * stride + k, count);
    UNROLLED(int j = 0; j < 4; j++) {
        Floats w = count < LANES ? load_some_entries(weights[j], k, count, narrow)
                                 : load_entries(weights[j], k, narrow);
#if defined(KERNELS_avx2)
        __asm__("" : "+x"(w)); /* gcc would load it again for each row */
#endif
        UNROLLED(int i = 0; i < rows; i++) sums[i][j] = add_product(sums[i][j], w, x[i]);
    }
}

/* The weights that come next, which are fetched a few bytes at each turn. */
typedef struct {
    uintptr_t address, pace;
} Ahead;

/* `rows` by four outputs. A `brisk` pace is up to four lines, and any other up to one. */
INLINE void float_tile(const int rows, const int narrow, const int brisk, const char *weights[4],
                       const float *inputs, int64_t stride, int64_t depth, Ahead *ahead,
                       Quad results[]) {
    Floats sums[FLOAT_ROWS][4] = {0};
    const int bytes = brisk ? 4 * LANES * (narrow ? 2 : 4) : LINE;
    int64_t k = 0;
    for (; k + LANES <= depth; k += LANES, ahead->address += ahead->pace) {
        UNROLLED(int n = 0; n < bytes; n += LINE)
        __builtin_prefetch((const void *)(ahead->address + n));
        float_turn(rows, narrow, sums, weights, inputs, stride, k, LANES);
    }
    if (k < depth)
        float_turn(rows, narrow, sums, weights, inputs, stride, k, depth - k);
    UNROLLED(int i = 0; i < rows; i++)
    results[i] = lane_sums(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
}

INLINE void store_quad(float *to, Quad values, int64_t count, int add) {
    if (count < 4) {
        for (int j = 0; j < count; j++)
            to[j] = add ? to[j] + values[j] : values[j];
        return;
    }
    Quad before = {0};
    if (add)
        memcpy(&before, to, sizeof before);
    values += before;
    memcpy(to, &values, sizeof values);
}

/* A few outputs for all rows. Meanwhile the weights of as many further outputs arrive, evenly. */
INLINE void float_sweep(const int narrow, const int brisk, const Matrix *matrix, Rows input,
                        int64_t top, int64_t bottom, int64_t first, int64_t last, Rows result,
                        int add) {
    const int64_t size = matrix->inputs, passes = parts(bottom - top, FLOAT_ROWS);
    Ahead ahead = {(uintptr_t)entry(matrix->weights, last * size, narrow),
                   (uintptr_t)parts(4 * LANES * (narrow ? 2 : 4), passes)};
    for (int64_t k = 0; k < size; k += DEPTH)
        for (int64_t row = top; row < bottom; row += FLOAT_ROWS)
            for (int64_t output = first; output < last; output += 4) {
                const char *weights[4];
                for (int j = 0; j < 4; j++) /* Past the end, the last output repeats. */
                    weights[j] =
                        entry(matrix->weights, smaller(output + j, last - 1) * size + k, narrow);
                Quad sums[FLOAT_ROWS];
                FOR_TILE(bottom - row, FLOAT_ROWS,
                         float_tile(N, narrow, brisk, weights, row_of(input, row) + k, input.stride,
                                    smaller(DEPTH, size - k), &ahead, sums));
                for (int64_t i = 0; i < smaller(FLOAT_ROWS, bottom - row); i++)
                    store_quad(row_of(result, row + i) + output, sums[i], last - output, add || k);
            }
}

/* Many rows outgrow the first cache, so each tile of them is fetched once for eight outputs. */
INLINE void multiply_floats(const int narrow, const Matrix *matrix, Rows input, int64_t top,
                            int64_t bottom, int64_t first, int64_t last, Rows result, int add) {
    const int64_t step = bottom - top > 3 * FLOAT_ROWS ? 8 : 4;
    for (int64_t output = first; output < last; output += step) {
        const int64_t end = smaller(output + step, last);
        if (step == 8)
            float_sweep(narrow, 0, matrix, input, top, bottom, output, end, result, add);
        else
            float_sweep(narrow, 1, matrix, input, top, bottom, output, end, result, add);
    }
}

/* How many inputs share a lane. */
INLINE int lane_inputs(int64_t format) {
    return format == BYTES ? 4 : 2;
}

/* `rows` by one panel, whose weights are [inputs / lane_inputs][PANEL][lane_inputs]. */
INLINE void integer_tile(const int rows, const int format, const Matrix *matrix, const Input *input,
                         int64_t row, int64_t first, Rows result, int add, int64_t ahead) {
    const int64_t size = padded(matrix->inputs, ROTATION), stride = input->rounded.stride;
    const int widens = format == WIDENED_BYTES, vector_bytes = (widens ? 2 : 4) * LANES;
    const char *weights = (const char *)matrix->weights + first * size * (format == WORDS ? 2 : 1);
    const float *inputs = row_of(input->rounded, row);
    Ints sums[TILE_ROWS][PANEL_VECTORS] = {0};
    const int64_t turns = size / lane_inputs(format);
#pragma GCC unroll 2
    for (int64_t k = 0; k < turns; k++) {
        Ints w[PANEL_VECTORS];
        UNROLLED(int j = 0; j < PANEL_VECTORS; j++) {
            if (j * vector_bytes % LINE == 0)
                __builtin_prefetch((const void *)((uintptr_t)weights + (uintptr_t)ahead));
            w[j] = widens ? load_widened(weights) : (Ints)load((const float *)weights);
            weights += vector_bytes;
        }
        UNROLLED(int i = 0; i < rows; i++) {
            const Ints x = load_repeated(inputs + i * stride + k);
            UNROLLED(int j = 0; j < PANEL_VECTORS; j++)
            sums[i][j] = format == BYTES ? add_byte_products(sums[i][j], w[j], x)
                                         : add_word_products(sums[i][j], w[j], x);
        }
    }
    /* If the loop below read `sums` itself, gcc would keep them in memory for the one above. */
    Ints totals[TILE_ROWS][PANEL_VECTORS];
    UNROLLED(int i = 0; i < rows; i++)
    UNROLLED(int j = 0; j < PANEL_VECTORS; j++) totals[i][j] = sums[i][j];
    for (int i = 0; i < rows; i++) {
        const float *about = input->scales + 2 * (row + i);
        const int32_t offset = format == BYTES ? BYTE_OFFSET * (int32_t)about[1] : 0;
        UNROLLED(int j = 0; j < PANEL_VECTORS; j++) {
            const int64_t output = first + j * LANES, count = matrix->outputs - output;
            float *to = row_of(result, row + i) + smaller(output, matrix->outputs);
            Floats values = __builtin_convertvector(totals[i][j] - offset, Floats);
            values *= load(matrix->scales + output) * about[0];
            store_some(to, add ? values + load_some(to, count) : values, count);
        }
    }
}

INLINE void multiply_integers(const int format, const Matrix *matrix, const Input *input,
                              int64_t top, int64_t bottom, int64_t first, int64_t last, Rows result,
                              int add) {
    const int64_t panel = PANEL * padded(matrix->inputs, ROTATION) * (format == WORDS ? 2 : 1);
    /* Summing 7-bit products in two steps takes a register more. */
    const int64_t step = format == BYTES && BYTE_BITS == 7 ? TILE_ROWS - 1 : TILE_ROWS;
    for (int64_t output = first; output < last; output += PANEL)
        for (int64_t row = top; row < bottom; row += step) {
            /* The last passes over a panel fetch the next, and others just ahead of themselves. */
            const int64_t ahead = row > top && row + 2 * step > bottom ? panel : 2048;
            FOR_TILE(smaller(step, bottom - row), TILE_ROWS,
                     integer_tile(N, format, matrix, input, row, output, result, add, ahead));
        }
}

/* Stores or adds outputs `first` to `last` of rows `top` to `bottom`. A panel starts at `first`. */
void multiply(const Matrix *matrix, const Input *input, int64_t top, int64_t bottom, int64_t first,
              int64_t last, Rows result, int add) {
    if (matrix->format == FLOAT32)
        multiply_floats(0, matrix, input->floats, top, bottom, first, last, result, add);
    else if (matrix->format == BFLOAT16)
        multiply_floats(1, matrix, input->floats, top, bottom, first, last, result, add);
    else if (matrix->format == WORDS)
        multiply_integers(WORDS, matrix, input, top, bottom, first, last, result, add);
    else if (BYTE_BITS > 0 && matrix->format == BYTES)
        multiply_integers(BYTES, matrix, input, top, bottom, first, last, result, add);
    else
        multiply_integers(WIDENED_BYTES, matrix, input, top, bottom, first, last, result, add);
    for (int64_t row = top; matrix->bias && row < bottom; row++)
        for (int64_t output = first; output < last; output++)
            row_of(result, row)[output] += matrix->bias[output];
}

/* Each two lanes that are `gap` apart become their sum and their difference. */
#define BUTTERFLY(values, gap)                                                                     \
    add_product(SHUFFLE(values, values, ACROSS, gap), values,                                      \
                pick((LANE_NUMBERS & gap) != 0, repeated(-1), repeated(1)))

/* Hadamard's rotation, which layers/integers.py has applied to the weights. */
static void rotate(float *block) {
    enum { VECTORS = ROTATION / LANES };
    Floats vectors[VECTORS];
    UNROLLED(int i = 0; i < VECTORS; i++) {
        Floats values = load(block + i * LANES);
        values = BUTTERFLY(values, 1);
        values = BUTTERFLY(values, 2);
        values = LANES > 4 ? BUTTERFLY(values, 4) : values;
        vectors[i] = LANES > 8 ? BUTTERFLY(values, 8) : values;
    }
    UNROLLED(int stage = 0; stage < 5; stage++) {
        UNROLLED(int i = 0; i < VECTORS; i++) {
            const int other = (i ^ 1 << stage) % VECTORS;
            const Floats a = vectors[i], b = vectors[other];
            if (i < other) {
                vectors[i] = a + b;
                vectors[other] = a - b;
            }
        }
    }
    UNROLLED(int i = 0; i < VECTORS; i++) store(block + i * LANES, vectors[i]);
}

/* Each row has its own scale: a shared one would make a sentence depend on its batch. */
void round_row(const Matrix *matrix, const Input *input, int64_t row, float *room) {
    const int64_t size = padded(matrix->inputs, ROTATION);
    memcpy(room, row_of(input->floats, row), (size_t)matrix->inputs * sizeof *room);
    memset(room + matrix->inputs, 0, (size_t)(size - matrix->inputs) * sizeof *room);
    for (int64_t k = 0; matrix->format != WORDS && k < size; k += ROTATION)
        rotate(room + k);
    Floats peaks = repeated(1e-15f), squares = {0};
    for (int64_t k = 0; k < size; k += LANES) {
        peaks = larger(peaks, magnitude(load(room + k)));
        squares = add_product(squares, load(room + k), load(room + k));
    }
    const float peak = largest_lane(peaks), norm = sqrtf(lane_sum(squares));
    const float unit = matrix->format == BYTES ? peak / 127 : fmaxf(peak / 32767, norm / WORD_NORM);
    char *rounded = (char *)row_of(input->rounded, row);
    Ints sums = {0};
    for (int64_t k = 0; k < size; k += LANES) {
        /* A row that is not finite becomes zeros, and its scale says so. */
        const Ints whole = isfinite(norm) ? nearest(load(room + k) * (1 / unit)) : (Ints){0};
        const LaneWords words = __builtin_convertvector(whole, LaneWords);
        if (matrix->format == BYTES) {
            const LaneBytes bytes = __builtin_convertvector(words, LaneBytes);
            memcpy(rounded + k, &bytes, sizeof bytes);
            sums += whole;
        } else {
            memcpy(rounded + 2 * k, &words, sizeof words);
        }
    }
    input->scales[2 * row] = isfinite(norm) ? unit : NAN;
    input->scales[2 * row + 1] = lane_sum(__builtin_convertvector(sums, Floats));
}
