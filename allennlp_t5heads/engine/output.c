/* From the decoder's output to the few tokens that a search wants.
 *
 * The output layer is the largest matrix, so a copy in integers screens the vocabulary, and only
 * the tokens that matter are scored again in float32. */
#include <math.h>

#include "engine.h"

/* A token with this share of the probability counts in the normaliser with its exact logit. */
#define HEAVY (1.0f / 256)

typedef struct {
    const OutputLayer *layer;
    const Work *work;
    const Offers *offers;
    Input input;
    int64_t blocks;
} Screening;

/* One row of the offers. */
typedef struct {
    const OutputLayer *layer;
    const float *hidden;
    float *logits, *blocks;
    int64_t block_count;
} Scores;

static Scores scores_of(const Screening *s, int64_t row) {
    return (Scores){s->layer, row_of(s->input.floats, row),
                    s->offers->logits + row * s->blocks * LOGIT_BLOCK,
                    s->offers->blocks + row * s->blocks * 2, s->blocks};
}

/* A block's maximum, and its sum of e^(logit - maximum). */
static void summarise(const Scores *scores, int64_t block) {
    const float *logits = scores->logits + block * LOGIT_BLOCK;
    Floats peaks[2] = {repeated(-INFINITY), repeated(-INFINITY)}, sums = {0};
    for (int k = 0; k < LOGIT_BLOCK; k += 2 * LANES)
        UNROLLED(int j = 0; j < 2; j++) peaks[j] = larger(peaks[j], load(logits + k + j * LANES));
    const float most = largest_lane(larger(peaks[0], peaks[1]));
    for (int k = 0; k < LOGIT_BLOCK; k += LANES)
        sums += exponential(load(logits + k) - most);
    scores->blocks[2 * block] = most;
    scores->blocks[2 * block + 1] = lane_sum(sums);
}

static void screen_block(const void *job, int64_t block) {
    const Screening *s = job;
    const int64_t first = block * LOGIT_BLOCK, rows = s->work->rows;
    const int64_t last = smaller(first + LOGIT_BLOCK, s->layer->screen.outputs);
    const Rows logits = {s->offers->logits, s->blocks * LOGIT_BLOCK};
    multiply(&s->layer->screen, &s->input, 0, rows, first, last, logits, 0);
    for (int64_t row = 0; row < rows; row++) {
        const Scores scores = scores_of(s, row);
        for (int64_t token = last; token < first + LOGIT_BLOCK; token++)
            scores.logits[token] = -INFINITY;
        summarise(&scores, block);
    }
}

static float make_exact(const Scores *scores, int64_t token) {
    if (!scores->layer->exact)
        return scores->logits[token];
    const int64_t size = scores->layer->screen.inputs;
    const float *weights = scores->layer->exact + token * size;
    Floats sums = {0};
    for (int64_t k = 0; k < size; k += LANES)
        sums = add_product(sums, load_some(weights + k, size - k),
                           load_some(scores->hidden + k, size - k));
    return scores->logits[token] = lane_sum(sums);
}

static float log_of_total(const Scores *scores) {
    float most = -INFINITY;
    double total = 0;
    for (int64_t block = 0; block < scores->block_count; block++)
        most = scores->blocks[2 * block] > most ? scores->blocks[2 * block] : most;
    for (int64_t block = 0; block < scores->block_count; block++)
        total += (double)(scores->blocks[2 * block + 1] * expf(scores->blocks[2 * block] - most));
    return (float)((double)most + log(total));
}

/* It does not depend on what was asked, so a token has one log-probability in every search. */
static float normaliser_of(const Scores *scores) {
    const float floor = log_of_total(scores) + logf(HEAVY);
    for (int64_t block = 0; block < scores->block_count; block++) {
        if (!(scores->blocks[2 * block] >= floor))
            continue;
        const int64_t last = smaller((block + 1) * LOGIT_BLOCK, scores->layer->screen.outputs);
        for (int64_t token = block * LOGIT_BLOCK; token < last; token++)
            if (scores->logits[token] >= floor)
                make_exact(scores, token);
        summarise(scores, block);
    }
    return log_of_total(scores);
}

/* Fills `tokens` and `best` with the `count` best allowed tokens among those at `floor` or above.
 * With `exactly`, each of those is scored again first. Of equals, the lower id comes first. */
static void find_best(const Scores *scores, const uint8_t *allowed, float floor, int exactly,
                      int64_t count, int32_t *tokens, float *best) {
    for (int64_t i = 0; i < count; i++) {
        tokens[i] = -1;
        best[i] = -INFINITY;
    }
    for (int64_t block = 0; block < scores->block_count; block++) {
        if (scores->blocks[2 * block] < floor)
            continue;
        const int64_t last = smaller((block + 1) * LOGIT_BLOCK, scores->layer->offered);
        for (int64_t token = block * LOGIT_BLOCK; token < last; token++) {
            if (scores->logits[token] < floor ||
                (allowed && !(allowed[token / 8] >> token % 8 & 1)))
                continue;
            const float logit = exactly ? make_exact(scores, token) : scores->logits[token];
            if (!(logit > best[count - 1]))
                continue;
            int64_t place = count - 1;
            for (; place && logit > best[place - 1]; place--) {
                tokens[place] = tokens[place - 1];
                best[place] = best[place - 1];
            }
            tokens[place] = (int32_t)token;
            best[place] = logit;
            if (!exactly)
                floor = best[count - 1];
        }
    }
}

/* How far a 16-bit logit can be from the true one. Rounding moves a vector by at most half a unit
 * in each entry, and neither is longer than WORD_NORM, so Cauchy and Schwarz bound both errors.
 * A twentieth is added for the rounding of float32 itself. */
static float error_bound(const Screening *s, int64_t row) {
    const float units = s->input.scales[2 * row] * (float)s->layer->coarsest;
    return 1.05f * WORD_NORM * sqrtf((float)s->layer->screen.inputs) * units;
}

static void answer_row(const void *job, int64_t row) {
    const Screening *s = job;
    const Scores scores = scores_of(s, row);
    const Ask *ask = &s->offers->asks[row];
    int32_t *tokens = s->offers->tokens + ask->first;
    float *values = s->offers->log_probs + ask->first;
    const float normaliser = s->offers->normalisers[row] = normaliser_of(&scores);
    if (ask->best) {
        const int64_t count = ask->best + s->layer->spare;
        find_best(&scores, ask->allowed, -INFINITY, 0, count, tokens, values);
        const float margin = s->layer->screen.format == WORDS ? 2 * error_bound(s, row) : 0;
        find_best(&scores, ask->allowed, values[count - 1] - margin, 1, ask->best, tokens, values);
    }
    for (int64_t i = 0; i < ask->given; i++)
        values[i] = make_exact(&scores, tokens[i]);
    for (int64_t i = 0; i < ask->best + ask->given; i++)
        values[i] = fminf(values[i] - normaliser, 0);
}

EXPORT void t5_offer(const Stack *decoder, const OutputLayer *layer, const Work *work,
                     const Offers *offers) {
    begin_call(work->threads);
    const Rows hidden = {work->hidden, decoder->width};
    const Input input = prepare(work, hidden, &decoder->last, (float)layer->scale, &layer->screen);
    const Screening s = {layer, work, offers, input, parts(layer->screen.outputs, LOGIT_BLOCK)};
    for_each(work->threads, s.blocks, screen_block, &s);
    for_each(work->threads, work->rows, answer_row, &s);
    end_call(work->threads);
}
