// Causal attention in float32 on a CPU, by blocks of 64 queries and 64 keys that stay in the caches.
//
// Scores are held as [key, query], so that a vector spans queries and the softmax never sums across one. They are in
// base 2. One thread does a whole head, so the result does not depend on the number of threads.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#if defined(__AVX512F__)
constexpr int64_t LANES = 16, TILE = 4;  // A tile of 4 rows by TILE vectors takes half of the registers.
#elif defined(__AVX__)
constexpr int64_t LANES = 8, TILE = 2;
#elif defined(__aarch64__)
constexpr int64_t LANES = 4, TILE = 4;
#else
constexpr int64_t LANES = 4, TILE = 2;
#endif
constexpr int64_t BLOCK = 64, VECTORS = BLOCK / LANES;
constexpr float LOG2_E = 1.44269504089f;

typedef float Vector __attribute__((vector_size(4 * LANES), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
struct Shape { int64_t batch, length, heads, kv_heads, dim; };  // Tensors are [batch, length, heads, dim].

namespace {

struct Matrix {  // Zeros at first. Its columns are a multiple of BLOCK.
    struct alignas(64) Line { float values[BLOCK]; };
    int64_t columns;
    std::vector<Line> lines;
    Matrix(int64_t rows, int64_t columns) : columns(columns), lines(rows * columns / BLOCK) {}
    float* row(int64_t index) { return reinterpret_cast<float*>(lines.data()) + index * columns; }
    Vector* vectors(int64_t index = 0) { return reinterpret_cast<Vector*>(row(index)); }
    void clear() { std::fill(lines.begin(), lines.end(), Line{}); }
};

// out[rows, b.columns] = or += a[rows, depth] b[depth, b.columns], where a[i, k] is at a[i * down + k * across].
template <bool ADD> [[gnu::noinline]]  // Inlined, it would share its registers with the softmax's constants.
void multiply(float* out, int64_t rows, const float* a, int64_t down, int64_t across, Matrix& b, int64_t depth) {
    const int64_t width = b.columns / LANES;
    const Vector* right = b.vectors();
    for (int64_t column = 0; column < width; column += TILE)
        for (int64_t row = 0; row < rows; row += 4) {
            Vector sums[4][TILE] = {};
            for (int64_t k = 0; k < depth; k++)
                for (int64_t i = 0; i < 4; i++)
                    for (int64_t j = 0; j < TILE; j++)
                        sums[i][j] += a[(row + i) * down + k * across] * right[k * width + column + j];
            Vector* tile = reinterpret_cast<Vector*>(out) + row * width + column;
            for (int64_t i = 0; i < 4; i++)
                for (int64_t j = 0; j < TILE; j++)
                    tile[i * width + j] = ADD ? tile[i * width + j] + sums[i][j] : sums[i][j];
        }
}

// 2^x for x up to 0, by a Taylor series. It is 0 below 2^-64, which keeps slow subnormal numbers out of the products.
inline Vector power_of_2(Vector x) {
    const Vector rounded = x + 12582912.f, f = x - (rounded - 12582912.f);  // The sum's low bits hold round(x).
    Vector series = f * 1.52527338e-5f + 1.54035304e-4f;
    for (float term : {1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f, 2.40226507e-1f, 6.93147181e-1f, 1.f})
        series = series * f + term;
    return x < -64.f ? Vector{} : series * (Vector)(((Bits)rounded + 127) << 23);
}

// One head of one sequence, whose rows are `stride` apart.
struct Head {
    float* data;
    int64_t stride, length, dim;
    Head(float* tensor, const Shape& s, int64_t sequence, int64_t head, int64_t heads)
        : data(tensor + (sequence * s.length * heads + head) * s.dim), stride(heads * s.dim), length(s.length),
          dim(s.dim) {}

    template <class Visit>
    void each(int64_t first, int64_t count, Visit visit) const {
        for (int64_t i = 0; i < std::min(count, length - first); i++)
            for (int64_t d = 0; d < dim; d++) visit(i, d, data[(first + i) * stride + d]);
    }
    Matrix rows(int64_t first, int64_t count) const {  // With zeros past the end.
        Matrix copy((count + BLOCK - 1) / BLOCK * BLOCK, dim);
        each(first, count, [&](int64_t i, int64_t d, float value) { copy.row(i)[d] = value; });
        return copy;
    }
    Matrix columns(int64_t first, float scale) const {  // One block, transposed.
        Matrix copy(dim, BLOCK);
        each(first, BLOCK, [&](int64_t i, int64_t d, float value) { copy.row(d)[i] = value * scale; });
        return copy;
    }
};

inline void score(Matrix& scores, Matrix& keys, int64_t key, Matrix& queries, int64_t query) {
    multiply<false>(scores.row(0), BLOCK, keys.row(key), keys.columns, 1, queries, keys.columns);
    for (int64_t i = 0; key == query && i < BLOCK; i++) std::fill_n(scores.row(i), i, -INFINITY);
}

void forward_head(Head q, Head k, Head v, Head out, float* log_totals, float scale) {
    Matrix keys = k.rows(0, k.length), values = v.rows(0, v.length), scores(BLOCK, BLOCK);
    for (int64_t query = 0; query < q.length; query += BLOCK) {
        Matrix queries = q.columns(query, scale * LOG2_E), sums(q.dim, BLOCK), peaks(1, BLOCK), totals(1, BLOCK);
        std::fill_n(peaks.row(0), BLOCK, -INFINITY);
        for (int64_t key = 0; key <= query; key += BLOCK) {
            score(scores, keys, key, queries, query);
            for (int64_t j = 0; j < VECTORS; j++) {
                Vector peak = peaks.vectors()[j], total = {};
                for (int64_t i = 0; i < BLOCK; i++) peak = scores.vectors(i)[j] > peak ? scores.vectors(i)[j] : peak;
                for (int64_t i = 0; i < BLOCK; i++)
                    total += scores.vectors(i)[j] = power_of_2(scores.vectors(i)[j] - peak);
                const Vector shrink = power_of_2(peaks.vectors()[j] - peak);
                for (int64_t d = 0; d < q.dim; d++) sums.vectors(d)[j] *= shrink;
                totals.vectors()[j] = totals.vectors()[j] * shrink + total;
                peaks.vectors()[j] = peak;
            }
            multiply<true>(sums.row(0), q.dim, values.row(key), 1, q.dim, scores, BLOCK);
        }
        out.each(query, BLOCK, [&](int64_t i, int64_t d, float& value) { value = sums.row(d)[i] / totals.row(0)[i]; });
        for (int64_t i = 0; i < std::min(BLOCK, q.length - query); i++)
            log_totals[query + i] = peaks.row(0)[i] + std::log2(totals.row(0)[i]);
    }
}

void backward_head(Head q, Head k, Head v, Head d_out, const float* log_totals, const float* dots, float scale,
                   Head d_q, Head d_k, Head d_v) {
    Matrix keys = k.rows(0, k.length), values = v.rows(0, v.length), d_keys = keys, d_values = values;
    Matrix scores(BLOCK, BLOCK), d_scores(BLOCK, BLOCK);
    d_keys.clear(), d_values.clear();
    for (int64_t query = 0; query < q.length; query += BLOCK) {
        Matrix queries = q.columns(query, scale * LOG2_E), errors = d_out.columns(query, 1), d_queries(q.dim, BLOCK);
        Matrix query_rows = q.rows(query, BLOCK), error_rows = d_out.rows(query, BLOCK), shifts(2, BLOCK);
        std::copy_n(log_totals + query, std::min(BLOCK, q.length - query), shifts.row(0));
        std::copy_n(dots + query, std::min(BLOCK, q.length - query), shifts.row(1));
        for (int64_t key = 0; key <= query; key += BLOCK) {
            score(scores, keys, key, queries, query);
            multiply<false>(d_scores.row(0), BLOCK, values.row(key), q.dim, 1, errors, q.dim);
            for (int64_t i = 0; i < BLOCK; i++)
                for (int64_t j = 0; j < VECTORS; j++) {
                    const Vector share = scores.vectors(i)[j] = power_of_2(scores.vectors(i)[j] - shifts.vectors(0)[j]);
                    d_scores.vectors(i)[j] = share * (d_scores.vectors(i)[j] - shifts.vectors(1)[j]);
                }
            multiply<true>(d_values.row(key), BLOCK, scores.row(0), BLOCK, 1, error_rows, BLOCK);
            multiply<true>(d_keys.row(key), BLOCK, d_scores.row(0), BLOCK, 1, query_rows, BLOCK);
            multiply<true>(d_queries.row(0), q.dim, keys.row(key), 1, q.dim, d_scores, BLOCK);
        }
        d_q.each(query, BLOCK, [&](int64_t i, int64_t d, float& value) { value = d_queries.row(d)[i] * scale; });
    }
    d_k.each(0, k.length, [&](int64_t i, int64_t d, float& value) { value = d_keys.row(i)[d] * scale; });
    d_v.each(0, v.length, [&](int64_t i, int64_t d, float& value) { value = d_values.row(i)[d]; });
}

template <class Work>
void each_head(const Shape& s, int threads, Work work) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t task = 0; task < s.batch * s.heads; task++) {
        const int64_t sequence = task / s.heads, head = task % s.heads;
        work([&](float* tensor) { return Head(tensor, s, sequence, head, s.heads); },
             [&](float* tensor) { return Head(tensor, s, sequence, head / (s.heads / s.kv_heads), s.kv_heads); },
             task * s.length);
    }
}

}  // namespace

// log_totals is [batch, heads, length].
extern "C" void forward(const Shape* shape, int threads, float scale, float* q, float* k, float* v, float* out,
                        float* log_totals) {
    each_head(*shape, threads, [&](auto own, auto shared, int64_t row) {
        forward_head(own(q), shared(k), shared(v), own(out), log_totals + row, scale);
    });
}

// dots, laid out like log_totals, holds each row of out times its gradient. d_k and d_v have a head for each of q's.
extern "C" void backward(const Shape* shape, int threads, float scale, float* q, float* k, float* v, float* d_out,
                         float* log_totals, float* dots, float* d_q, float* d_k, float* d_v) {
    each_head(*shape, threads, [&](auto own, auto shared, int64_t row) {
        backward_head(own(q), shared(k), shared(v), own(d_out), log_totals + row, dots + row, scale, own(d_q), own(d_k),
                      own(d_v));
    });
}
