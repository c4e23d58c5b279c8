/* Attention with a running softmax, so that its memory does not grow with the keys. */
#include <math.h>

#include "engine.h"

typedef struct {
    float most, total; /* the largest score so far, and the sum of e^(score - most) */
    float kept;        /* by how much the newest stretch has shrunk all earlier weights */
} Softmax;

/* Turns a stretch of products into weights. `offset` is its first position less the query's. */
static void weigh(const Attention *attention, int64_t head, int64_t offset, float *scores,
                  int64_t count, Softmax *softmax) {
    const int64_t reach = attention->reach, end = padded(count, LANES);
    const float *bias = attention->bias;
    if (bias) /* Its table ends with a stretch of one value, on both sides. */
        bias += head * (2 * reach + 1) + reach +
                smaller(offset < -reach ? -reach : offset, reach - STRETCH);
    Floats peaks = repeated(softmax->most), sums = {0};
    for (int64_t key = 0; key < end; key += LANES) {
        Floats values = load(scores + key) * (float)attention->scale;
        if (bias)
            values += load(bias + key);
        const Ints is_real = LANE_NUMBERS < (int32_t)(count - key);
        values = pick(is_real, values, repeated(-INFINITY));
        peaks = larger(peaks, values);
        store(scores + key, values);
    }
    const float most = largest_lane(peaks);
    for (int64_t key = 0; key < end; key += LANES) {
        const Floats weights = exponential(load(scores + key) - most);
        store(scores + key, weights);
        sums += weights;
    }
    softmax->kept = exponential(repeated(softmax->most - most))[0];
    softmax->total = softmax->total * softmax->kept + lane_sum(sums);
    softmax->most = most;
}

/* Adds a stretch's weighted values to those before it. */
INLINE void mix_in(float *mixed, int64_t count, Floats sums, const Softmax *softmax, int is_first,
                   int is_last) {
    if (!is_first)
        sums = add_product(sums, load_some(mixed, count), repeated(softmax->kept));
    store_some(mixed, is_last ? sums * (1 / softmax->total) : sums, count);
}

/* In a cache, a head's key and value are each padded to a multiple of KEYS. */
INLINE int64_t key_entries(const Attention *attention) {
    return padded(attention->key_size, KEYS);
}

INLINE int64_t head_entries(const Attention *attention) {
    return key_entries(attention) + padded(attention->value_size, KEYS);
}

/* Keys are [length / KEYS][key_size][KEYS], and values [value_size / KEYS][length][KEYS]. */
typedef struct {
    void *keys, *values;
    int64_t length; /* padded */
} Source;

INLINE Source source_of(const Attention *attention, const Group *group, int64_t head) {
    const int64_t length = padded(group->length, KEYS), narrow = attention->narrow;
    const int64_t before = attention->offset + head * head_entries(attention);
    void *keys = entry(group->source, before * length, (int)narrow);
    return (Source){keys, entry(keys, key_entries(attention) * length, (int)narrow), length};
}

void store_source(const Attention *attention, const Group *group, int64_t head, Rows keys,
                  Rows values) {
    const Source source = source_of(attention, group, head);
    const int64_t key_size = attention->key_size, value_size = attention->value_size;
    const int narrow = (int)attention->narrow;
    for (int64_t i = 0; i < group->count; i++) {
        const int64_t position = group->position + i;
        const float *key = row_of(keys, group->first + i) + head * key_size;
        const float *value = row_of(values, group->first + i) + head * value_size;
        const int64_t place = position / KEYS * KEYS * key_size + position % KEYS;
        for (int64_t k = 0; k < key_size; k++)
            store_entry(source.keys, place + k * KEYS, key[k], narrow);
        for (int64_t k = 0; k < value_size; k += KEYS)
            for (int64_t n = 0; n < smaller(KEYS, value_size - k); n++)
                store_entry(source.values, k * source.length + position * KEYS + n, value[k + n],
                            narrow);
    }
}

/* `rows` of `factors` [rows][depth] times a panel [depth][KEYS]. It serves keys and values. */
INLINE void panel_product(const int rows, const int narrow, const float *factors, int64_t stride,
                          const void *panel, int64_t depth, Floats sums[][2]) {
    UNROLLED(int i = 0; i < rows; i++) sums[i][0] = sums[i][1] = (Floats){0};
    for (int64_t k = 0; k < depth; k++) {
        __builtin_prefetch((const void *)((uintptr_t)entry(panel, k * KEYS, narrow) + 2048));
        const Floats low = load_entries(panel, k * KEYS, narrow);
        const Floats high = load_entries(panel, k * KEYS + LANES, narrow);
        UNROLLED(int i = 0; i < rows; i++) {
            const Floats factor = repeated(factors[i * stride + k]);
            sums[i][0] = add_product(sums[i][0], factor, low);
            sums[i][1] = add_product(sums[i][1], factor, high);
        }
    }
}

INLINE void source_tile(const int rows, const int narrow, const Attention *attention,
                        const Group *group, int64_t head, int64_t first, Rows queries, Rows mixed) {
    const Source source = source_of(attention, group, head);
    const int64_t key_size = attention->key_size, value_size = attention->value_size;
    const float *query = row_of(queries, group->first + first) + head * key_size;
    float scores[TILE_ROWS][STRETCH];
    Floats sums[TILE_ROWS][2];
    Softmax softmax[TILE_ROWS];
    for (int i = 0; i < rows; i++)
        softmax[i] = (Softmax){-INFINITY, 0, 0};
    for (int64_t start = 0; start < group->length; start += STRETCH) {
        const int64_t count = smaller(STRETCH, group->length - start);
        for (int64_t key = 0; key < count; key += KEYS) {
            const void *panel = entry(source.keys, (start + key) * key_size, narrow);
            panel_product(rows, narrow, query, queries.stride, panel, key_size, sums);
            UNROLLED(int i = 0; i < rows; i++) {
                store(scores[i] + key, sums[i][0]);
                store(scores[i] + key + LANES, sums[i][1]);
            }
        }
        for (int i = 0; i < rows; i++)
            weigh(attention, head, start - (group->position + first + i), scores[i], count,
                  &softmax[i]);
        for (int64_t k = 0; k < value_size; k += KEYS) {
            const void *panel = entry(source.values, k * source.length + start * KEYS, narrow);
            panel_product(rows, narrow, (const float *)scores, STRETCH, panel, count, sums);
            UNROLLED(int i = 0; i < rows; i++) {
                float *to = row_of(mixed, group->first + first + i) + head * value_size + k;
                UNROLLED(int j = 0; j < 2; j++)
                mix_in(to + j * LANES, value_size - k - j * LANES, sums[i][j], &softmax[i], !start,
                       start + count == group->length);
            }
        }
    }
}

/* The encoder's attention, and the decoder's to the source. A tile of queries shares each read. */
void attend_source(const Attention *attention, const Group *group, int64_t head, Rows queries,
                   Rows mixed) {
    for (int64_t first = 0; first < group->count; first += TILE_ROWS) {
        if (attention->narrow) {
            FOR_TILE(group->count - first, TILE_ROWS,
                     source_tile(N, 1, attention, group, head, first, queries, mixed));
        } else {
            FOR_TILE(group->count - first, TILE_ROWS,
                     source_tile(N, 0, attention, group, head, first, queries, mixed));
        }
    }
}

/* A column's key, which its value follows. */
INLINE char *column_of(const Attention *attention, const Group *group, int64_t head,
                       uint32_t column) {
    const int64_t size = head_entries(attention), before = attention->offset + head * size;
    return entry(group->pages[column / PAGE], before * PAGE + column % PAGE * size,
                 (int)attention->narrow);
}

INLINE void score_columns(const int narrow, const Attention *attention, const float *query,
                          const char *columns[], int64_t count, float *scores) {
    const int64_t key_size = attention->key_size;
    const int64_t bytes = head_entries(attention) * (narrow ? 2 : 4);
    for (int64_t key = 0; key < padded(count, LANES); key += 4) {
        const char *four[4];
        Floats sums[4] = {0};
        UNROLLED(int j = 0; j < 4; j++) {
            four[j] = columns[smaller(key + j, count - 1)];
            for (int64_t byte = 0; key + j + 4 < count && byte < bytes; byte += 64)
                __builtin_prefetch(columns[key + j + 4] + byte);
        }
        for (int64_t k = 0; k < key_size; k += LANES) {
            const Floats part = load_some(query + k, key_size - k);
            UNROLLED(int j = 0; j < 4; j++)
            sums[j] = add_product(sums[j], part, load_entries(four[j], k, narrow));
        }
        const Quad dots = lane_sums(sums[0], sums[1], sums[2], sums[3]);
        memcpy(scores + key, &dots, sizeof dots);
    }
}

INLINE void attend_path(const int narrow, const Attention *attention, const Group *group,
                        int64_t head, const float *query, const uint32_t *path, int64_t length,
                        float *mixed) {
    Softmax softmax = {-INFINITY, 0, 0};
    for (int64_t start = 0; start < length; start += STRETCH) {
        const int64_t count = smaller(STRETCH, length - start);
        const char *columns[STRETCH];
        float scores[STRETCH + 1];
        for (int64_t key = 0; key < count; key++)
            columns[key] = column_of(attention, group, head, path[start + key]);
        score_columns(narrow, attention, query, columns, count, scores);
        weigh(attention, head, start - (length - 1), scores, count, &softmax);
        scores[count] = 0;
        for (int64_t k = 0; k < attention->value_size; k += KEYS) {
            const int64_t place = key_entries(attention) + k;
            Floats sums[2][2] = {
                0}; /* for even and odd keys, so that neither waits for the other */
            for (int64_t key = 0; key < count; key += 2)
                UNROLLED(int i = 0; i < 2; i++) {
                    const char *column = columns[smaller(key + i, count - 1)];
                    UNROLLED(int j = 0; j < 2; j++)
                    sums[i][j] = add_product(sums[i][j], repeated(scores[key + i]),
                                             load_entries(column, place + j * LANES, narrow));
                }
            UNROLLED(int j = 0; j < 2; j++)
            mix_in(mixed + k + j * LANES, attention->value_size - k - j * LANES,
                   sums[0][j] + sums[1][j], &softmax, !start, start + count == length);
        }
    }
}

INLINE void store_padded(void *entries, const float *values, int64_t size, int narrow) {
    for (int64_t k = 0; k < size; k++)
        store_entry(entries, k, values[k], narrow);
    memset(entry(entries, size, narrow), 0, (size_t)(padded(size, KEYS) - size) * (narrow ? 2 : 4));
}

/* The decoder's attention to itself. A row's path may name the columns of rows before it. */
void attend_paths(const Attention *attention, const Work *work, const Group *group, int64_t head,
                  const Rows projected[3], Rows mixed) {
    const int64_t key_size = attention->key_size, value_size = attention->value_size;
    const int narrow = (int)attention->narrow;
    for (int64_t row = group->first; row < group->first + group->count; row++) {
        const int64_t start = row ? work->path_ends[row - 1] : 0;
        const int64_t length = work->path_ends[row] - start;
        const uint32_t *path = work->columns + start;
        char *column = column_of(attention, group, head, path[length - 1]);
        store_padded(column, row_of(projected[1], row) + head * key_size, key_size, narrow);
        store_padded(entry(column, key_entries(attention), narrow),
                     row_of(projected[2], row) + head * value_size, value_size, narrow);
        const float *query = row_of(projected[0], row) + head * key_size;
        float *to = row_of(mixed, row) + head * value_size;
        if (narrow)
            attend_path(1, attention, group, head, query, path, length, to);
        else
            attend_path(0, attention, group, head, query, path, length, to);
    }
}
