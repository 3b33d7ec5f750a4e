// Matrix products for a few tokens, and a whole Llama pass, for this very processor. native.py builds and calls it.
//
// Decoding is bound by reading the weights. So they are stored in as few bits as lose nothing, or quantized, in the
// order in which they are read, and a pass makes no call back into Python. All arithmetic is float32.
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef __AVX512F__
#define LANES 16
#define TILE 10  // panels times tokens that are computed together: their sums and the weights fill the registers
#else
#define LANES 8
#define TILE 5
#endif
#ifdef __SSE4A__   // only AMD has this. Its memory serves one stream best, fetched far ahead and past the caches
#define STREAMS 1  // the most panels in a tile
#define NEAR FAR   // bytes by which fetching runs ahead of reading
#define KEEP 0     // the cache that they are fetched into, as __builtin_prefetch counts
#else
#define STREAMS 3
#define NEAR 768
#define KEEP 3
#endif
#define FAR 16384           // NEAR for quantized weights, whose scales are read out of turn
#define PANEL (2 * LANES)   // outputs that lie together
#define BLOCK 300000        // inputs that stay in the processor's caches while the weights go by
#define DEPTH 1024          // the inputs of a quantized panel that are restored at a time
#define FEW (TILE * 2 / 3)  // up to so many tokens, they are restored in registers instead
#define MANY 48             // tokens from which the arithmetic takes far longer than the reading
#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define ROUND_UP(a, b) (((a) + (b) - 1) / (b) * (b))

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float eight __attribute__((vector_size(32), aligned(4), may_alias));
typedef int32_t eight_words __attribute__((vector_size(32), aligned(4), may_alias));

typedef struct {
    char *weights;  // [panels, inputs, PANEL] numbers; or, if quantized, [panels, words, PANEL] as `Words` has them
    float *bias;    // [outputs, rounded up to whole panels], or none
    int64_t inputs, outputs, bits, panel_bytes;
    int64_t group;  // the inputs that share a scale; 0 if it is not quantized
} Matrix;

// A part of a product.
typedef struct {
    const char *weights, *ahead;  // while those are read, these are fetched,
    int64_t stride;               // so many bytes for every two inputs
    int64_t first, apart;         // the first output, and the panels from each of the tile's to the next
    int64_t from, inputs;
    const float *x;
    float *y;
    int add;
} Tile;

int64_t panel_size(void) { return PANEL; }

// Whether the upper 16 bits hold every number exactly, as they do for a checkpoint that was saved in bfloat16.
int64_t fits_16_bits(const uint32_t *numbers, int64_t count) {
    uint32_t lower = 0;
    for (int64_t i = 0; i < count; i++) lower |= numbers[i];
    return (lower & 0xffff) == 0;
}

// `rows` points at each output's float32 weights. In 16 bits, a lane's word holds outputs o and o + LANES.
void pack(const Matrix *m, const float **rows, int64_t threads) {
#pragma omp parallel for num_threads(threads) schedule(static, PANEL)
    for (int64_t output = 0; output < m->outputs; output++) {
        char *panel = m->weights + output / PANEL * m->panel_bytes;
        const int64_t place = output % PANEL, pair = place % LANES * 2 + place / LANES;
        for (int64_t k = 0; k < m->inputs; k++)
            if (m->bits == 32) ((float *)panel)[k * PANEL + place] = rows[output][k];
            else memcpy(panel + 2 * (k * PANEL + pair), (const char *)(rows[output] + k) + 2, 2);
    }
}

// The sums of token `t` for the panel that begins at output `at`. Not inline, which would take the compiler a minute.
__attribute__((noinline)) static void store(const Matrix *m, const Tile *tile, int64_t at, int64_t t, floats low,
                                            floats high) {
    const int add = tile->add || tile->from;
    float *y = tile->y + t * m->outputs + at;
    if (m->bias && !tile->from) low += *(floats *)(m->bias + at), high += *(floats *)(m->bias + at + LANES);
    if (at + PANEL <= m->outputs) {
        if (add) low += ((floats *)y)[0], high += ((floats *)y)[1];
        ((floats *)y)[0] = low, ((floats *)y)[1] = high;
    } else
        for (int o = 0; at + o < m->outputs; o++) y[o] = (add ? y[o] : 0) + (o < LANES ? low : high)[o % LANES];
}

INLINE void fetch(const char *ahead, const int bytes, const int once) {
    for (int line = 0; line < bytes; line += 64)
        if (once) __builtin_prefetch(ahead + line, 0, KEEP);
        else __builtin_prefetch(ahead + line, 0, 2);
}

// `panels` panels of numbers times `tokens` tokens.
INLINE void plain_tile(const Matrix *m, const Tile *tile, const int panels, const int tokens, const int bits) {
    const int64_t width = m->inputs, inputs = tile->inputs, gap = tile->apart * m->panel_bytes, stride = tile->stride;
    const char *ahead = tile->ahead;
    const float *x = tile->x + tile->from;
    floats low[TILE] = {0}, high[TILE] = {0};  // [panels * tokens]
    for (int t = 0; t < tokens; t++) fetch((char *)(tile->y + t * m->outputs + tile->first), 4 * PANEL, 0);
    for (int64_t k = 0; k < inputs; k += 2, ahead += stride)
#pragma GCC unroll 3
        for (int p = 0; p < panels; p++) {
            const words *w = (const words *)(tile->weights + p * gap);
            fetch(ahead + p * gap, 64, 2 * tokens <= TILE);
            if (stride > 64) fetch(ahead + p * gap + 64, PANEL * bits / 4 - 64, 2 * tokens <= TILE);
#pragma GCC unroll 2
            for (int odd = 0; odd < 2; odd++) {
                floats a, b;
                if (bits == 32) a = (floats)w[2 * (k + odd)], b = (floats)w[2 * (k + odd) + 1];
                if (bits == 16) a = (floats)(w[k + odd] << 16), b = (floats)(w[k + odd] & -65536);
#pragma GCC unroll 12
                for (int t = 0; t < tokens; t++) {
                    low[p * tokens + t] += a * x[t * width + k + odd];
                    high[p * tokens + t] += b * x[t * width + k + odd];
                }
            }
        }
    floats sums[TILE][2];
#pragma GCC unroll 12
    for (int n = 0; n < panels * tokens; n++) sums[n][0] = low[n], sums[n][1] = high[n];
    for (int n = 0; n < panels * tokens; n++)
        store(m, tile, tile->first + n / tokens * tile->apart * PANEL, n % tokens, sums[n][0], sums[n][1]);
}

INLINE float total(eight v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }

// A group's scales and offsets, such that weight = scale * (2 ** bits + the stored level) + base. See `restored`.
typedef struct {
    floats scale, base;
} Range;

INLINE Range range_of(words pair, int bits) {
    const floats scale = (floats)(pair << 16), offset = (floats)(pair & -65536);
    return (Range){scale, offset - scale * (float)(3 << (bits - 1))};
}

// The weights whose levels begin at bit `at`. As the top of the fraction of 2 ** bits, a level needs no conversion.
INLINE floats restored(words levels, int at, int bits, Range range) {
    const int place = 23 - bits;
    const words moved = at < place ? levels << (place - at) : levels >> (at - place);
    return (floats)((moved & (((1 << bits) - 1) << place)) | ((127 + bits) << 23)) * range.scale + range.base;
}

// A quantized panel times `tokens` tokens. Each group is made of whole words.
INLINE void quantized_tile(const Matrix *m, const Tile *tile, const int tokens, const int bits) {
    const int chains = tokens > 2 ? 1 : 2;  // of additions, each of which waits for the one before
    const int64_t inputs = m->inputs, group = m->group;
    const words *pairs = (const words *)tile->weights, *w = pairs + 2 * ((inputs + group - 1) / group);
    const char *ahead = tile->weights + FAR;
    floats low[TILE] = {0}, high[TILE] = {0};  // [chains * tokens]
    for (int64_t k = 0; k < inputs; pairs += 2) {
        const Range left = range_of(pairs[0], bits), right = range_of(pairs[1], bits);
        fetch(ahead, 4 * PANEL, 1), ahead += 4 * PANEL;
        for (const int64_t end = MIN(k + group, inputs); k < end; k += 32 / bits, w += 2) {
            fetch(ahead, 4 * PANEL, 1), ahead += 4 * PANEL;
#pragma GCC unroll 8
            for (int n = 0; n < 32 / bits; n++) {
                const floats a = restored(w[0], n * bits, bits, left), b = restored(w[1], n * bits, bits, right);
#pragma GCC unroll 12
                for (int t = 0; t < tokens; t++) {
                    low[n % chains * tokens + t] += a * tile->x[t * inputs + k + n];
                    high[n % chains * tokens + t] += b * tile->x[t * inputs + k + n];
                }
            }
        }
    }
#pragma GCC unroll 12
    for (int t = 0; t < tokens; t++) {
        if (chains > 1) low[t] += low[tokens + t], high[t] += high[tokens + t];
        store(m, tile, tile->first, t, low[t], high[t]);
    }
}

#if LANES == 16
// The same for one or two tokens in 4 bits, with fewer operations. One vector holds all the levels, so a level is
// looked up in it. The scale and the offset are applied once to a group's sums, and not to each weight.
INLINE void four_bit_tile(const Matrix *m, const Tile *tile, const int tokens) {
    const floats levels = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
    const int64_t inputs = m->inputs, group = m->group, chains = tokens > 1 ? 1 : 2;
    const words *pairs = (const words *)tile->weights, *w = pairs + 2 * ((inputs + group - 1) / group);
    const char *ahead = tile->weights + FAR;
    floats sums[2][2] = {0};
    for (int64_t k = 0; k < inputs; pairs += 2) {
        floats own[2][2] = {0};  // [chains * tokens]: the group's levels times its inputs
        eight plain[2] = {0};    // and its inputs alone
        fetch(ahead, 4 * PANEL, 1), ahead += 4 * PANEL;
        for (const int64_t end = MIN(k + group, inputs); k < end; k += 8, w += 2) {
            fetch(ahead, 4 * PANEL, 1), ahead += 4 * PANEL;
#pragma GCC unroll 8
            for (int n = 0; n < 8; n++) {
                const floats a = __builtin_shuffle(levels, w[0] >> 4 * n), b = __builtin_shuffle(levels, w[1] >> 4 * n);
                for (int t = 0; t < tokens; t++) {
                    own[n % chains + t][0] += a * tile->x[t * inputs + k + n];
                    own[n % chains + t][1] += b * tile->x[t * inputs + k + n];
                }
            }
            for (int t = 0; t < tokens; t++) plain[t] += *(const eight *)(tile->x + t * inputs + k);
        }
        for (int t = 0; t < tokens; t++)
            for (int half = 0; half < 2; half++) {
                if (chains > 1) own[0][half] += own[1][half];
                sums[t][half] += own[t][half] * (floats)(pairs[half] << 16);
                sums[t][half] += total(plain[t]) * (floats)(pairs[half] & -65536);
            }
    }
    for (int t = 0; t < tokens; t++) store(m, tile, tile->first, t, sums[t][0], sums[t][1]);
}
#endif

// The tile's inputs of a quantized panel, as numbers. `bits` is a constant for the usual sizes.
INLINE void restore(const Matrix *m, const Tile *tile, floats *numbers, const int bits) {
    const int64_t group = m->group, last = tile->from + tile->inputs, each = 32 / bits;
    const words *pairs = (const words *)tile->weights, *w = pairs + 2 * ((m->inputs + group - 1) / group);
    for (int64_t k = tile->from, g = k / group; k < last; g++) {
        const Range left = range_of(pairs[2 * g], bits), right = range_of(pairs[2 * g + 1], bits);
        for (const int64_t end = MIN((g + 1) * group, last); k < end;) {
            const words a = w[k / each * 2], b = w[k / each * 2 + 1];
            if (k % each || k + each > end) {
                const int at = k++ % each * bits;
                *numbers++ = restored(a, at, bits, left), *numbers++ = restored(b, at, bits, right);
                continue;
            }
#pragma GCC unroll 8
            for (int n = 0; n < each; n++, k++)
                *numbers++ = restored(a, n * bits, bits, left), *numbers++ = restored(b, n * bits, bits, right);
        }
    }
}

#define CASE(panels, tokens, bits)                                             \
    case (bits * 16 + tokens) * 8 + panels:                                    \
        if (bits < 16 && tokens <= FEW) quantized_tile(m, tile, tokens, bits); \
        if (bits >= 16 && panels <= STREAMS && panels * (tokens) <= TILE)      \
            plain_tile(m, tile, panels, tokens, bits);                         \
        break;
#define FOUR(panels, after, bits) \
    CASE(panels, after + 1, bits) CASE(panels, after + 2, bits) CASE(panels, after + 3, bits) CASE(panels, after + 4, bits)
#define EIGHT(bits) FOUR(1, 0, bits) FOUR(1, 4, bits)
#define CASES(bits) EIGHT(bits) FOUR(1, 8, bits) FOUR(3, 0, bits) CASE(2, 2, bits) CASE(2, 4, bits) CASE(2, 5, bits)

// Each case is compiled on its own, with its sums in registers.
static void any_tile(const Matrix *m, const Tile *tile, int64_t panels, int64_t tokens, int64_t bits) {
#if LANES == 16
    if (bits == 4 && tokens == 1) return four_bit_tile(m, tile, 1);
    if (bits == 4 && tokens == 2) return four_bit_tile(m, tile, 2);
#endif
    switch ((bits * 16 + tokens) * 8 + panels) { EIGHT(4) EIGHT(8) CASES(16) CASES(32) }
}

// One panel times a block of tokens, in tiles of even sizes, so that no count of tokens falls off a cliff.
static void many_tiles(const Matrix *m, Tile tile, int64_t tokens) {
    floats numbers[2 * DEPTH] __attribute__((aligned(64)));
    const int64_t tiles = (tokens + TILE - 1) / TILE;
    const char *next = tile.weights + (tiles == 1 && !m->group ? NEAR : m->panel_bytes);
    tile.stride = 2 * m->panel_bytes / m->inputs / tiles;
    for (; tile.from < m->inputs; tile.from += tile.inputs) {
        if (m->group) tile.inputs = MIN(DEPTH, m->inputs - tile.from);
        if (m->bits == 4) restore(m, &tile, numbers, 4);
        else if (m->bits == 8) restore(m, &tile, numbers, 8);
        else if (m->group) restore(m, &tile, numbers, m->bits);
        for (int64_t n = 0; n < tiles; n++) {
            const int64_t t = tokens * n / tiles;
            Tile part = tile;
            part.x += t * m->inputs, part.y += t * m->outputs;
            part.ahead = next + m->panel_bytes * (tile.from * tiles + tile.inputs * n) / (m->inputs * tiles);
            if (m->group) part.weights = (const char *)numbers;
            any_tile(m, &part, 1, tokens * (n + 1) / tiles - t, m->group ? 32 : m->bits);
        }
    }
}

// No stream has to be kept going here, so a thread that is ahead can take more of the work.
static void multiply_many(const Matrix *m, const float *x, float *y, int64_t tokens, int add) {
    const int64_t panels = (m->outputs + PANEL - 1) / PANEL, tiles = (tokens + TILE - 1) / TILE;
    const int64_t blocks = MIN(tokens * m->inputs / BLOCK + 1, tiles);
#pragma omp for schedule(guided)
    for (int64_t task = 0; task < blocks * panels; task++) {
        const int64_t n = task / panels, p = task % panels, t = tiles * n / blocks * TILE;
        const Tile tile = {.weights = m->weights + p * m->panel_bytes, .first = p * PANEL, .inputs = m->inputs,
                           .x = x + t * m->inputs, .y = y + t * m->outputs, .add = add};
        many_tiles(m, tile, MIN(tiles * (n + 1) / blocks * TILE, tokens) - t);
    }
}

// y [tokens, outputs] = x [tokens, inputs] times the matrix, or y += that. Every thread of the team calls it.
static void multiply(const Matrix *m, const float *x, float *y, int64_t tokens, int add) {
    if (tokens > MANY) return multiply_many(m, x, y, tokens, add);
    const int64_t all = (m->outputs + PANEL - 1) / PANEL, me = omp_get_thread_num(), team = omp_get_num_threads();
    const int64_t begin = all * me / team, end = all * (me + 1) / team;  // this thread's panels
    const int64_t streams = m->group ? 1 : MIN(STREAMS, TILE / tokens);
    const int64_t each = streams > 1 ? (end - begin) / streams : 0;  // the panels of a stream; the rest go singly
    const int in_registers = (m->bits == 4 || m->bits == 8) && tokens <= FEW && (m->group | m->inputs) % 8 == 0;
    Tile tile = {.stride = PANEL * m->bits / 4, .apart = each, .inputs = m->inputs, .x = x, .y = y, .add = add};
    for (int64_t p = begin; p < begin + each; p++) {
        tile.first = p * PANEL, tile.weights = m->weights + p * m->panel_bytes, tile.ahead = tile.weights + NEAR;
        any_tile(m, &tile, streams, tokens, m->bits);
    }
    for (int64_t p = begin + each * streams; p < end; p++) {
        tile.first = p * PANEL, tile.weights = m->weights + p * m->panel_bytes;
        if (in_registers) any_tile(m, &tile, 1, tokens, m->bits);
        else many_tiles(m, tile, tokens);
    }
#pragma omp barrier
}

void linear(const Matrix *m, const float *x, float *y, int64_t tokens, int64_t threads) {
    if (!tokens) return;
#pragma omp parallel num_threads(threads)
    multiply(m, x, y, tokens, 0);
}

typedef struct {
    const Matrix *qkv, *out, *gate_up, *down;
    const float *norm_1, *norm_2;
    float eps_1, eps_2, scale;
} Layer;

typedef struct {
    int64_t layers, heads, key_heads, head_dim, tokens, spans, sinks, room, first_wanted;
    const Layer *layer;
    const int64_t *windows;  // [layers]; 0 for none
    float **pools;           // [layers, 2] of [slots, key_heads, head_dim]
    const int64_t *tables;   // the rows' lists of slots, end to end
    const int64_t *starts;   // [tokens]: where the list of each token's row begins
    const int64_t *places;   // [tokens]: its place in that list
    const int64_t *cuts;     // [spans + 1]: a span is one token, or many of one row, which attend together
    const float *cos, *sin;  // [tokens, head_dim]
    float *x, *normed, *wide, *attended, *gated;  // [tokens, ...]: the states, and room to work
} Pass;

// e ** x for x below 88: a power of two, times a polynomial of the rest.
INLINE floats exponential(floats x) {
    const words tiny = x < -87.0f;
    const floats whole = (x * 1.44269504f + 12582912.0f) - 12582912.0f;  // adding 1.5 * 2 ** 23 rounds
    const floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    floats series = r * (1 / 5040.0f) + 1 / 720.0f;
    series = ((((series * r + 1 / 120.0f) * r + 1 / 24.0f) * r + 1 / 6.0f) * r + 0.5f) * r * r + r + 1;
    const words power = (__builtin_convertvector(whole, words) + 127) << 23;
    return (floats)((words)(series * (floats)power) & ~tiny);
}

INLINE floats either(words first, floats a, floats b) { return (floats)(((words)a & first) | ((words)b & ~first)); }

static void normalise(const Pass *p, const float *weight, float eps, int64_t width) {
#pragma omp for
    for (int64_t t = 0; t < p->tokens; t++) {
        const float *x = p->x + t * width;
        eight squares = {0};
        for (int64_t i = 0; i < width; i += 8) squares += *(const eight *)(x + i) * *(const eight *)(x + i);
        const float factor = 1 / sqrtf(total(squares) / width + eps);
        for (int64_t i = 0; i < width; i++) p->normed[t * width + i] = weight[i] * (x[i] * factor);
    }
}

static void rotate_and_store(const Pass *p, float *keys, float *values) {
    const int64_t d = p->head_dim, kept = p->key_heads * d;
#pragma omp for
    for (int64_t t = 0; t < p->tokens; t++) {
        float *qkv = p->wide + t * (p->heads * d + 2 * kept);
        const float *cos = p->cos + t * d, *sin = p->sin + t * d;
        for (float *head = qkv; head < qkv + p->heads * d + kept; head += d)
            for (int64_t i = 0, j = d / 2; j < d; i++, j++) {
                const float a = head[i], b = head[j];
                head[i] = a * cos[i] - b * sin[i];
                head[j] = b * cos[j] + a * sin[j];
            }
        const int64_t slot = p->tables[p->starts[t] + p->places[t]];
        memcpy(keys + slot * kept, qkv + p->heads * d, 4 * kept);
        memcpy(values + slot * kept, qkv + p->heads * d + kept, 4 * kept);
    }
}

// Eight totals at once, by adding neighbours three times over.
INLINE eight totals(const eight *v) {
    const eight_words even = {0, 2, 8, 10, 4, 6, 12, 14}, lower = {0, 1, 2, 3, 8, 9, 10, 11};
#define PAIRS(a, b) (__builtin_shuffle(a, b, even) + __builtin_shuffle(a, b, even + 1))
    const eight a = PAIRS(v[0], v[1]), b = PAIRS(v[2], v[3]), c = PAIRS(v[4], v[5]), d = PAIRS(v[6], v[7]);
    const eight left = PAIRS(a, b), right = PAIRS(c, d);
    return __builtin_shuffle(left, right, lower) + __builtin_shuffle(left, right, lower + 4);
}

// In place, on `count` scores that have room up to a multiple of LANES.
static void softmax(float *scores, int64_t count) {
    for (int64_t n = count; n % LANES; n++) scores[n] = -1e30f;
    floats *all = (floats *)scores, most = all[0], weights = {0};
    const int64_t vectors = (count + LANES - 1) / LANES;
    for (int64_t n = 1; n < vectors; n++) most = either(all[n] > most, all[n], most);
    float best = most[0], sum = 0;
    for (int i = 1; i < LANES; i++) best = most[i] > best ? most[i] : best;
    for (int64_t n = 0; n < vectors; n++) weights += all[n] = exponential(all[n] - best);
    for (int i = 0; i < LANES; i += 8) sum += total(*(eight *)((float *)&weights + i));
    for (int64_t n = 0; n < vectors; n++) all[n] *= 1 / sum;
}

// `heads` heads of one token, which share a key head. Eight keys at a time serve them all from the nearest cache.
// `d` is a constant for the usual size, so that the sums stay in registers.
INLINE void attend(const Pass *p, int64_t t, int64_t first, int64_t heads, const float *keys, const float *values,
                   float scale, int64_t window, float *scores, const int64_t d) {
    const int64_t *slots = p->tables + p->starts[t], end = p->places[t] + 1, kept = p->key_heads * d;
    const int64_t oldest = window && end > window ? end - window : 0, sinks = p->sinks < oldest ? p->sinks : oldest;
    const int64_t count = sinks + end - oldest, offset = first / (p->heads / p->key_heads) * d, room = count + LANES;
    const eight *queries = (const eight *)(p->wide + t * (p->heads * d + 2 * kept) + first * d), *rows[8];
    eight *attended = (eight *)(p->attended + (t * p->heads + first) * d);
#define ROW(tensor, n) ((const eight *)(tensor + slots[(n) < sinks ? (n) : (n) - sinks + oldest] * kept + offset))
// The eight rows from n on. Past the end the last row stands in, and gets no weight.
#define FETCH(tensor)                                                                               \
    for (int64_t j = 0; j < 8; j++) {                                                               \
        rows[j] = ROW(tensor, n + j < count ? n + j : count - 1);                                   \
        if (n + j + 8 < count)                                                                      \
            for (int64_t i = 0; i < d / 8; i += 2) __builtin_prefetch(ROW(tensor, n + j + 8) + i);  \
    }
    for (int64_t n = 0; n < count; n += 8) {
        FETCH(keys)
        for (int64_t h = 0; h < heads; h++) {
            eight sums[8] = {0};
            for (int64_t i = 0; i < d / 8; i++)
                for (int j = 0; j < 8; j++) sums[j] += queries[h * d / 8 + i] * rows[j][i];
            *(eight *)(scores + h * room + n) = totals(sums) * scale;
        }
    }
    for (int64_t h = 0; h < heads; h++) softmax(scores + h * room, count);
    memset(attended, 0, 4 * heads * d);
    for (int64_t n = 0; n < count; n += 8) {
        FETCH(values)
        for (int64_t h = 0; h < heads; h++) {
            float weights[8];
            memcpy(weights, scores + h * room + n, sizeof weights);
            for (int64_t i = 0; i < d / 8; i++) {
                eight sum = attended[h * d / 8 + i];
                for (int j = 0; j < 8; j++) sum += weights[j] * rows[j][i];
                attended[h * d / 8 + i] = sum;
            }
        }
    }
}

// The same for the tokens of a span, as two matrix products: their keys and values are first laid out in panels.
static void attend_span(const Pass *p, int64_t begin, int64_t end, int64_t key_head, const float *keys,
                        const float *values, float scale, float *room) {
    const int64_t d = p->head_dim, kept = p->key_heads * d, heads = p->heads / p->key_heads;
    const int64_t count = p->places[end - 1] + 1, padded = ROUND_UP(count, PANEL), width = ROUND_UP(d, PANEL);
    float *key_panels = room, *value_panels = room + padded * d, *scores = value_panels + padded * width;
    float mixed[TILE * 256];  // [TILE, width]
    for (int64_t n = 0; n < padded; n++) {  // past the end the last row stands in, and gets no weight
        const int64_t at = p->tables[p->starts[begin] + MIN(n, count - 1)] * kept + key_head * d;
        for (int64_t i = 0; i < d; i++) key_panels[(n / PANEL * d + i) * PANEL + n % PANEL] = keys[at + i] * scale;
        for (int64_t i = 0; i < width; i += 8)
            *(eight *)(value_panels + (i / PANEL * padded + n) * PANEL + i % PANEL) = *(eight *)(values + at + i % d);
    }
    const Matrix by_keys = {.inputs = p->heads * d + 2 * kept, .outputs = padded};
    const Matrix by_values = {.inputs = padded, .outputs = width};
    for (int64_t head = key_head * heads; head < (key_head + 1) * heads; head++)
        for (int64_t t = begin, tokens; t < end; t += tokens) {
            tokens = MIN(TILE, end - t);
            const int64_t seen = ROUND_UP(p->places[t + tokens - 1] + 1, 8);
            Tile tile = {.ahead = (char *)room, .inputs = d, .x = p->wide + t * by_keys.inputs + head * d, .y = scores};
            for (; tile.first < seen; tile.first += PANEL) {
                tile.weights = (char *)(key_panels + tile.first * d);
                any_tile(&by_keys, &tile, 1, tokens, 32);
            }
            for (int64_t j = 0; j < tokens; j++) {
                const int64_t own = p->places[t + j] + 1;
                softmax(scores + j * padded, own);
                memset(scores + j * padded + own, 0, 4 * (seen - own));
            }
            tile = (Tile){.ahead = (char *)room, .inputs = seen, .x = scores, .y = mixed};
            for (; tile.first < d; tile.first += PANEL) {
                tile.weights = (char *)(value_panels + tile.first * padded);
                any_tile(&by_values, &tile, 1, tokens, 32);
            }
            for (int64_t j = 0; j < tokens; j++)
                memcpy(p->attended + ((t + j) * p->heads + head) * d, mixed + j * width, 4 * d);
        }
}

static void gate(const Pass *p, int64_t width) {
#pragma omp for
    for (int64_t t = 0; t < p->tokens; t++)
        for (int64_t next = 0; next < width; next += LANES) {
            const float *both = p->wide + 2 * t * width;
            const int64_t i = MIN(next, width - LANES);  // the last vector may overlap the one before
            const floats g = *(floats *)(both + i), up = *(floats *)(both + width + i);
            const floats small = exponential((floats)((words)g | INT32_MIN));  // of -|g|, which cannot overflow
            const floats sigmoid = either(g < 0, small, (floats){0} + 1) / (1 + small);
            *(floats *)(p->gated + t * width + i) = g * sigmoid * up;
        }
}

// Every layer of a Llama, on the packed line p->x. `room` has p->room numbers for each thread's attention.
void llama(const Pass *p, float *room, int64_t threads) {
    // Heads that attend together. One token has too few such groups to keep all the threads busy.
    const int64_t together = p->tokens > 1 ? p->heads / p->key_heads : 1;
    int64_t taken = 0;
#pragma omp parallel num_threads(threads)
    {
        float *own = room + __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED) * p->room;
        for (int64_t n = 0; n < p->layers; n++) {
            const Layer *layer = p->layer + n;
            float *keys = p->pools[2 * n], *values = p->pools[2 * n + 1];
            normalise(p, layer->norm_1, layer->eps_1, layer->qkv->inputs);
            multiply(layer->qkv, p->normed, p->wide, p->tokens, 0);
            rotate_and_store(p, keys, values);
#pragma omp for schedule(dynamic)
            for (int64_t task = 0; task < p->spans * p->heads; task += together) {
                const int64_t span = p->spans - 1 - task / p->heads, head = task % p->heads;  // the longest first
                const int64_t t = p->cuts[span], end = p->cuts[span + 1];
                const int64_t window = p->windows[n], d = p->head_dim;
                if (end > t + 1) attend_span(p, t, end, head / together, keys, values, layer->scale, own);
                else if (d == 64) attend(p, t, head, together, keys, values, layer->scale, window, own, 64);
                else attend(p, t, head, together, keys, values, layer->scale, window, own, d);
            }
            Pass rest = *p;  // after the last attention, only the tokens that get logits matter
            if (n == p->layers - 1) {
                rest.tokens -= p->first_wanted;
                rest.x += p->first_wanted * layer->out->outputs, rest.attended += p->first_wanted * layer->out->inputs;
            }
            multiply(layer->out, rest.attended, rest.x, rest.tokens, 1);
            normalise(&rest, layer->norm_2, layer->eps_2, layer->qkv->inputs);
            multiply(layer->gate_up, rest.normed, rest.wide, rest.tokens, 0);
            gate(&rest, layer->down->inputs);
            multiply(layer->down, rest.gated, rest.x, rest.tokens, 1);
        }
    }
}
