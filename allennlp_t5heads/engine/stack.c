/* The encoder's and the decoder's layers, as sequences of parallel loops. */
#include <math.h>

#include "engine.h"

enum {
    CHUNK = PANEL < 32 ? 32 : PANEL, /* outputs of one task */
    ROWS_A_TASK = 4,                 /* of those that norm and round rows */
    BLOCK_ROWS = 144,                /* that share a pass over the weights, from the second cache */
};

static const Norm NO_NORM = {0};

/* The stride is no power of two, so that rows do not compete for one set of the cache. */
Rows room_for(const Work *work, int room, int64_t size) {
    return (Rows){work->room[room], padded(size, ROTATION) + 16};
}

static void normalise(const Norm *norm, const float *row, int64_t width, float *result) {
    float mean = 0;
    if (norm->bias) {
        Floats sums = {0};
        for (int64_t k = 0; k < width; k += LANES)
            sums += load_some(row + k, width - k);
        mean = lane_sum(sums) / (float)width;
    }
    for (int64_t k = 0; k < width; k++)
        result[k] = row[k] - mean;
    Floats squares = {0};
    for (int64_t k = 0; k < width; k += LANES) {
        const Floats values = load_some(result + k, width - k);
        squares = add_product(squares, values, values);
    }
    const float scale = 1 / sqrtf(lane_sum(squares) / (float)width + (float)norm->epsilon);
    for (int64_t k = 0; k < width; k++)
        result[k] = result[k] * scale * norm->gain[k];
    for (int64_t k = 0; norm->bias && k < width; k++)
        result[k] += norm->bias[k];
}

typedef struct {
    const Work *work;
    Rows rows;
    const Norm *norm;
    float scale;
    const Matrix *matrix;
    Input input;
} Preparing;

static void prepare_rows(const void *job, int64_t task) {
    const Preparing *p = job;
    const int64_t size = p->matrix->inputs, top = task * ROWS_A_TASK;
    for (int64_t row = top; row < smaller(top + ROWS_A_TASK, p->work->rows); row++) {
        float *ready = row_of(p->input.floats, row);
        if (p->norm->gain)
            normalise(p->norm, row_of(p->rows, row), size, ready);
        for (int64_t k = 0; p->scale != 1 && k < size; k++)
            ready[k] *= p->scale;
        if (p->matrix->scales)
            round_row(p->matrix, &p->input, row, row_of(room_for(p->work, ROTATED, size), row));
    }
}

/* Norms and rounds rows as `matrix` needs them. Without a norm, `scale` changes `rows` itself. */
Input prepare(const Work *work, Rows rows, const Norm *norm, float scale, const Matrix *matrix) {
    const Rows floats = norm->gain ? room_for(work, NORMED, matrix->inputs) : rows;
    const Input input = {floats, room_for(work, ROUNDED, matrix->inputs / 2 + 1), work->row_scales};
    if (norm->gain || scale != 1 || matrix->scales)
        for_each(work->threads, parts(work->rows, ROWS_A_TASK), prepare_rows,
                 &(Preparing){work, rows, norm, scale, matrix, input});
    return input;
}

/* Norms the residual stream in place. */
static void renormalise(const Work *work, const Norm *norm, int64_t width) {
    const Rows hidden = {work->hidden, width};
    if (norm->gain)
        for_each(
            work->threads, parts(work->rows, ROWS_A_TASK), prepare_rows,
            &(Preparing){work, hidden, norm, 1, &(Matrix){.inputs = width}, {.floats = hidden}});
}

static Floats activated(int64_t activation, Floats x) {
    if (activation == RELU)
        return larger(x, (Floats){0});
    if (activation == SILU)
        return x / (1 + exponential(-x));
    if (activation == GELU_TANH)
        return x / (1 + exponential(x * (-1.5957691216f - 0.0713548163f * x * x)));
    /* The normal distribution's tail, by formula 7.1.26 of Abramowitz and Stegun. */
    const Floats t = 1 / (1 + 0.2316418883f * magnitude(x));
    const Floats series =
        t * (0.254829592f +
             t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    const Floats tail = 0.5f * series * exponential(-0.5f * x * x);
    return x * pick(x < 0, tail, 1 - tail);
}

/* Products of one input with up to three matrices. */
typedef struct {
    const Work *work;
    Input input;
    const Matrix *matrices[3];
    Rows results[3];
    int add;
    const FeedForward *activating; /* whose activation and gate follow the first product */
    int64_t chunks, block_rows;
} Products;

static void multiply_chunk(const void *job, int64_t task) {
    const Products *p = job;
    const int64_t top = task / p->chunks * p->block_rows;
    const int64_t bottom = smaller(top + p->block_rows, p->work->rows);
    int64_t first = task % p->chunks * CHUNK, which = 0;
    while (first >= p->matrices[which]->outputs)
        first -= padded(p->matrices[which++]->outputs, CHUNK);
    const int64_t last = smaller(first + CHUNK, p->matrices[which]->outputs);
    multiply(p->matrices[which], &p->input, top, bottom, first, last, p->results[which], p->add);
    if (!p->activating)
        return;
    const Matrix *values = &p->activating->values;
    if (values->outputs)
        multiply(values, &p->input, top, bottom, first, last, p->results[1], 0);
    for (int64_t row = top; row < bottom; row++)
        for (int64_t k = first; k < last; k += LANES) {
            float *gate = row_of(p->results[0], row) + k;
            Floats result = activated(p->activating->activation, load_some(gate, last - k));
            if (values->outputs)
                result *= load_some(row_of(p->results[1], row) + k, last - k);
            store_some(gate, result, last - k);
        }
}

static void run_products(Products p) {
    const int64_t blocks = parts(p.work->rows, BLOCK_ROWS);
    p.block_rows = padded(parts(p.work->rows, blocks), TILE_ROWS);
    for (int i = 0; i < 3 && p.matrices[i]; i++)
        p.chunks += parts(p.matrices[i]->outputs, CHUNK);
    for_each(p.work->threads, parts(p.work->rows, p.block_rows) * p.chunks, multiply_chunk, &p);
}

static void add_to_stream(const Work *work, Rows rows, const Matrix *matrix, const Norm *after) {
    const Input input = prepare(work, rows, &NO_NORM, 1, matrix);
    run_products((Products){work, input, {matrix}, {{work->hidden, matrix->outputs}}, .add = 1});
    renormalise(work, after, matrix->outputs);
}

static void feed_forward(const Work *work, const FeedForward *layer) {
    const Matrix *widen = &layer->widen;
    const Input input =
        prepare(work, (Rows){work->hidden, widen->inputs}, &layer->before, 1, widen);
    const Rows inner = room_for(work, PROJECTED, widen->outputs);
    const Rows values = room_for(work, PROJECTED + 1, widen->outputs);
    run_products((Products){work, input, {widen}, {inner, values}, .activating = layer});
    add_to_stream(work, inner, &layer->narrow, &layer->after);
}

/* Loops over every head of every group. */
typedef struct {
    const Work *work;
    const Attention *attention;
    Rows projected[3], mixed; /* queries, keys and values; the heads' outputs */
} Heads;

static Heads heads_of(const Work *work, const Attention *attention) {
    return (Heads){work,
                   attention,
                   {room_for(work, PROJECTED, attention->query.outputs),
                    room_for(work, PROJECTED + 1, attention->key.outputs),
                    room_for(work, PROJECTED + 2, attention->value.outputs)},
                   room_for(work, MIXED, attention->value.outputs)};
}

static void for_each_head(const Heads *heads, Task *task) {
    for_each(heads->work->threads, heads->work->group_count * heads->attention->heads, task, heads);
}

static void store_head(const void *job, int64_t task) {
    const Heads *h = job;
    const Group *group = &h->work->groups[task / h->attention->heads];
    store_source(h->attention, group, task % h->attention->heads, h->projected[1], h->projected[2]);
}

static void attend_source_head(const void *job, int64_t task) {
    const Heads *h = job;
    const Group *group = &h->work->groups[task / h->attention->heads];
    attend_source(h->attention, group, task % h->attention->heads, h->projected[0], h->mixed);
}

static void attend_paths_head(const void *job, int64_t task) {
    const Heads *h = job;
    const Group *group = &h->work->groups[task / h->attention->heads];
    attend_paths(h->attention, h->work, group, task % h->attention->heads, h->projected, h->mixed);
}

static Input attention_input(const Work *work, const Attention *attention, const Norm *norm) {
    return prepare(work, (Rows){work->hidden, attention->key.inputs}, norm, 1, &attention->key);
}

static void remember(const Work *work, const Attention *attention, Input input) {
    const Heads h = heads_of(work, attention);
    run_products((Products){work,
                            input,
                            {&attention->key, &attention->value},
                            {h.projected[1], h.projected[2]},
                            .add = 0});
    for_each_head(&h, store_head);
}

static void source_attention(const Work *work, const Attention *attention) {
    const Heads h = heads_of(work, attention);
    const Input input = attention_input(work, attention, &attention->before);
    run_products((Products){work, input, {&attention->query}, {h.projected[0]}, .add = 0});
    for_each_head(&h, attend_source_head);
    add_to_stream(work, h.mixed, &attention->output, &attention->after);
}

static void own_attention(const Work *work, const Attention *attention) {
    const Heads h = heads_of(work, attention);
    const Input input = attention_input(work, attention, &attention->before);
    run_products((Products){work,
                            input,
                            {&attention->query, &attention->key, &attention->value},
                            {h.projected[0], h.projected[1], h.projected[2]},
                            .add = 0});
    for_each_head(&h, attend_paths_head);
    add_to_stream(work, h.mixed, &attention->output, &attention->after);
}

/* An encoder layer takes two passes over a source's rows, so that a call can have just a few of
 * them. The first stores their keys and values, and the second does the rest. */
EXPORT void t5_remember(const Layer *layer, const Work *work) {
    begin_call(work->threads);
    remember(work, &layer->own, attention_input(work, &layer->own, &layer->own.before));
    end_call(work->threads);
}

EXPORT void t5_encode(const Layer *layer, const Work *work) {
    begin_call(work->threads);
    source_attention(work, &layer->own);
    feed_forward(work, &layer->feed_forward);
    end_call(work->threads);
}

/* Ends the encoder, and stores the keys and values that each decoder layer reads from it. */
EXPORT void t5_hand_over(const Stack *encoder, const Stack *decoder, const Work *work) {
    begin_call(work->threads);
    const Input input = attention_input(work, &decoder->layers->cross, &encoder->last);
    for (int64_t i = 0; i < decoder->depth; i++)
        remember(work, &decoder->layers[i].cross, input);
    end_call(work->threads);
}

/* Runs every layer of the decoder. t5_offer does its last norm. */
EXPORT void t5_decode(const Stack *decoder, const Work *work) {
    begin_call(work->threads);
    for (const Layer *layer = decoder->layers; layer < decoder->layers + decoder->depth; layer++) {
        own_attention(work, &layer->own);
        source_attention(work, &layer->cross);
        feed_forward(work, &layer->feed_forward);
    }
    end_call(work->threads);
}
