/* What native.py hands to the engine, and what the engine's files share.
 *
 * The engine allocates nothing and checks nothing: native.py owns every buffer, and has checked
 * every size and index. Each sum has one fixed order, whatever the batch and the threads, so a
 * row's result does not depend on its neighbours. */
#pragma once

#include <stdint.h>

#include "vectors.h"

#define EXPORT __attribute__((visibility("default")))

enum {
    ROTATION = 128,    /* inputs that one rotation mixes; rounded rows are padded to a multiple */
    PAGE = 16,         /* columns in a page of the decoder's own cache */
    STRETCH = 256,     /* keys that one turn of the running softmax takes */
    KEYS = 2 * LANES,  /* keys that lie side by side in a source's cache */
    LOGIT_BLOCK = 256, /* logits that share a maximum and a sum */
    WORD_NORM = 46000, /* of a row rounded to 16 bits, so that a product of two fits in 32 */
};

/* A matrix's format. Rows are rounded to bytes for BYTES, and to 16 bits for the last two. */
enum { FLOAT32, BFLOAT16, BYTES, WIDENED_BYTES, WORDS };
enum { RELU, GELU, GELU_TANH, SILU };

typedef struct {
    /* Floats are [outputs][inputs]. Integers are in panels, as layers/integers.py lays them out. */
    void *weights;
    float *scales;     /* [outputs], of integers */
    const float *bias; /* [outputs], or NULL */
    int64_t inputs, outputs, format;
} Matrix;

typedef struct {
    const float *gain; /* [width]; NULL leaves a row as it is */
    const float *bias; /* [width] for a layer norm; NULL for T5's */
    double epsilon;
} Norm;

typedef struct {
    Norm before, after; /* on the way in, and on the residual stream afterwards */
    Matrix query, key, value, output;
    const float *bias; /* [heads][2 * reach + 1] by a key's position less the query's, or NULL */
    double scale;
    int64_t heads, key_size, value_size, reach;
    int64_t narrow; /* whether its cache holds bfloat16 */
    int64_t offset; /* in a cache: the entries that earlier layers take for each token */
} Attention;

typedef struct {
    Norm before, after;
    Matrix widen, values, narrow; /* without a gate, `values` has no outputs */
    int64_t activation;
} FeedForward;

typedef struct {
    Attention own, cross;
    FeedForward feed_forward;
} Layer;

typedef struct {
    const Layer *layers;
    Norm last;
    int64_t depth, width;
} Stack;

typedef struct {
    Matrix screen;      /* to find the tokens that matter */
    const float *exact; /* [outputs][inputs], to score those again, or NULL */
    double scale;       /* of the decoder's output */
    double coarsest;    /* the largest of the screen's scales */
    int64_t offered;    /* ids from here on are never among the best */
    int64_t spare;      /* further tokens to score again, where no error bound says which */
} OutputLayer;

/* Neighbouring rows of one source. */
typedef struct {
    int64_t first, count;
    int64_t position; /* of the first row, in the encoder */
    int64_t length;   /* of the source */
    void *source;     /* for each layer and head: keys, then values, each in panels of KEYS */
    void **pages;     /* each [layers][heads][PAGE][key and value] */
} Group;

/* What one row wants of the output layer. */
typedef struct {
    int64_t first;          /* of its places in `tokens` and `log_probs` */
    int64_t best, given;    /* how many to find, or else how many stand in `tokens` already */
    const uint8_t *allowed; /* a bit for each id, or NULL */
} Ask;

/* One call's rows, and its room. */
typedef struct {
    float *hidden; /* [rows][width]: the residual stream */
    const Group *groups;
    const uint32_t *columns;  /* each row's path in turn, which ends with its own column */
    const int64_t *path_ends; /* [rows], in `columns` */
    float *room[7];           /* each [rows][the widest layer, padded] */
    float *row_scales;        /* [rows][2] */
    int64_t rows, group_count, threads;
} Work;

typedef struct {
    const Ask *asks; /* [rows] */
    int32_t *tokens; /* -1 where too few are allowed */
    float *log_probs;
    float *normalisers; /* [rows] */
    float *logits;      /* [rows][blocks * LOGIT_BLOCK] */
    float *blocks;      /* [rows][blocks][maximum, sum] */
} Offers;

typedef struct {
    float *values;
    int64_t stride;
} Rows;

/* Rows that are ready for a product. */
typedef struct {
    Rows floats;
    Rows rounded;  /* four bytes hold two or four integers */
    float *scales; /* [rows][scale, sum of the integers] */
} Input;

INLINE int64_t smaller(int64_t a, int64_t b) {
    return a < b ? a : b;
}

INLINE int64_t parts(int64_t count, int64_t size) {
    return (count + size - 1) / size;
}

INLINE int64_t padded(int64_t count, int64_t size) {
    return parts(count, size) * size;
}

INLINE float *row_of(Rows rows, int64_t row) {
    return rows.values + row * rows.stride;
}

/* threads.c: call `task` with every number below `count`, and return when all have finished. */
typedef void Task(const void *job, int64_t number);
void begin_call(int64_t threads);
void end_call(int64_t threads);
void for_each(int64_t threads, int64_t count, Task *task, const void *job);

/* products.c */
void round_row(const Matrix *matrix, const Input *input, int64_t row, float *room);
void multiply(const Matrix *matrix, const Input *input, int64_t top, int64_t bottom, int64_t first,
              int64_t last, Rows result, int add);

/* attention.c: each works on one head of one group. */
void store_source(const Attention *attention, const Group *group, int64_t head, Rows keys,
                  Rows values);
void attend_source(const Attention *attention, const Group *group, int64_t head, Rows queries,
                   Rows mixed);
void attend_paths(const Attention *attention, const Work *work, const Group *group, int64_t head,
                  const Rows projected[3], Rows mixed);

/* stack.c */
enum { NORMED, ROTATED, ROUNDED, MIXED, PROJECTED }; /* what each room holds; three are projected */
Rows room_for(const Work *work, int room, int64_t size);
Input prepare(const Work *work, Rows rows, const Norm *norm, float scale, const Matrix *matrix);
