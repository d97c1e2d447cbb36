// Attention by blocks of 64 queries and 64 keys that stay in the caches. Blocks that the mask hides are skipped.
//
// Scores are held as [key, query], so that a vector spans queries and the softmax never sums across one. They are
// scaled only after their peak is taken off, so that the largest gives exactly 1, however large it is. One thread does
// a whole head, so the result does not depend on the number of threads.

#include <vector>

#include "tiles.h"

namespace {

constexpr int64_t BLOCK = 64;

// Query i is at key i + offset. It sees the keys that are from `least` to `most` behind it, in its own document.
struct Mask {
    int64_t offset, least, most, queries, keys;
    const int64_t* ids;                                // Of the keys, or null.
    std::vector<std::pair<int64_t, int64_t>> key_ids;  // The lowest and the highest of each block.

    std::pair<int64_t, int64_t> id_range(int64_t first, int64_t end) const {
        if (!ids) return {0, 0};
        const auto [low, high] = std::minmax_element(ids + first, ids + std::min(first + BLOCK, end));
        return {*low, *high};
    }

    // Visits each block of keys of which a block of queries may see some, and says whether they all see all of it.
    template <class Visit> void each_block(int64_t query, Visit visit) {
        for (int64_t key = key_ids.size() * BLOCK; key < keys; key += BLOCK) key_ids.push_back(id_range(key, keys));
        const auto [low, high] = id_range(query + offset, queries + offset);
        for (int64_t key = 0; key < keys; key += BLOCK) {
            const int64_t behind = query + offset - key;
            const auto [key_low, key_high] = key_ids[key / BLOCK];
            if (behind + BLOCK <= least || behind - BLOCK >= most || key_high < low || high < key_low) continue;
            const bool within = behind - BLOCK + 1 >= least && behind + BLOCK - 1 <= most && key + BLOCK <= keys;
            visit(key, within && key_low == high && key_high == low);
        }
    }

    void hide(const Matrix& scores, int64_t key, int64_t query) const {
        const int64_t count = std::min(BLOCK, queries - query);
        for (int64_t i = 0; i < BLOCK; i++) {
            const int64_t level = key + i - query - offset, end = key + i < keys ? BLOCK : 0;
            const int32_t first = std::clamp(level + least, {}, end), past = std::clamp(level + most + 1, {}, end);
            float* row = scores[i];
#pragma omp simd
            for (int32_t j = 0; j < BLOCK; j++) row[j] = (j >= first) & (j < past) ? row[j] : -INFINITY;
            if (!ids || !end) continue;
            const int64_t *of_queries = ids + query + offset, own = ids[key + i];
#pragma omp simd
            for (int64_t j = 0; j < count; j++) row[j] = of_queries[j] == own ? row[j] : -INFINITY;
        }
    }
};

// Two keys' values for a vector of queries go into a right factor.
template <bool PAIRS>
INLINE void put_right(const Matrix& factor, int64_t key, int64_t query, Vector first, Vector second) {
    if constexpr (PAIRS) at(factor[key / 2] + query) = zip(first, second);
    else at(factor[key] + query) = first, at(factor[key + 1] + query) = second;
}

// A key's values for a vector of queries go into a left factor.
template <bool PAIRS> INLINE void put_left(const Matrix& factor, int64_t key, int64_t query, Vector values) {
    if constexpr (PAIRS) *reinterpret_cast<Halves*>(factor[key] + query / 2) = narrow(values);
    else at(factor[key] + query) = values;
}

// A sequence's [length, dim] as the left factors [dim, block] of its blocks, one under the other.
template <bool PAIRS> Matrix turned_blocks(View whole) {
    const int64_t height = round_up(whole.columns, 16);
    Matrix copy(parts(whole.rows, BLOCK) * height, depth_of<PAIRS>(BLOCK));
    for (int64_t row = 0; row < whole.rows; row += BLOCK)
        pack<PAIRS, false>(copy[row / BLOCK * height], copy.stride, whole.part(row, BLOCK).turned());
    return copy;
}

// As a factor with room for whole blocks, which are zero past its end.
template <bool PAIRS, bool RIGHT> Matrix padded(View from, int64_t rows, int64_t columns) {
    Matrix copy(RIGHT ? depth_of<PAIRS>(rows) : rows, RIGHT ? columns : depth_of<PAIRS>(columns));
    if (from.rows < rows || from.columns < columns) copy.clear();
    pack<PAIRS, RIGHT>(copy[0], copy.stride, from);
    return copy;
}

// out[query, d] = sums[d, query] * factors[query]
void write_turned(View out, const Matrix& sums, const float* factors) {
    for (int64_t query = 0; query < out.rows; query += LANES)
        for (int64_t d = 0; d < out.columns; d += LANES) {
            Vector square[LANES];
    UNROLLED for (int64_t i = 0; i < LANES; i++) square[i] = load(sums[d + i] + query) * load(factors + query);
            transpose(square);
            for (int64_t i = 0; i < LANES; i++) out.set(query + i, d, square[i]);
        }
}

template <bool PAIRS> void forward_head(View q, View k, View v, View out, float* softmaxes, float sink, float scale, Mask mask) {
    const Matrix keys = padded<PAIRS, false>(k, round_up(k.rows, BLOCK), k.columns), values = turned_blocks<PAIRS>(v);
    const Matrix scores(BLOCK, BLOCK), shares(BLOCK, BLOCK), sums(v.columns, BLOCK);
    const float rate = scale * LOG2_E;
    for (int64_t query = 0; query < q.rows; query += BLOCK) {
        const Matrix queries = padded<PAIRS, true>(q.part(query, BLOCK).turned(), q.columns, BLOCK);
        float peaks[BLOCK], totals[BLOCK];
        std::fill_n(peaks, BLOCK, std::max(sink / scale, -1e38f)), std::fill_n(totals, BLOCK, sink != -INFINITY);
        sums.clear();
        mask.each_block(query, [&](int64_t key, bool sees_all) {
            multiply<PAIRS, false>(from(scores), from(keys, key), from(queries), BLOCK, BLOCK, keys.columns);
            if (!sees_all) mask.hide(scores, key, query);
            for (int64_t j = 0; j < BLOCK; j += LANES) {
                Vector peak = at(scores[0] + j), total = {};
                for (int64_t i = 0; i < BLOCK; i += 2) peak = higher(higher(at(scores[i] + j), at(scores[i + 1] + j)), peak);
                peak = higher(peak, at(peaks + j));
                for (int64_t i = 0; i < BLOCK; i += 2) {
                    const Vector first = power_of_2((at(scores[i] + j) - peak) * rate);
                    const Vector second = power_of_2((at(scores[i + 1] + j) - peak) * rate);
                    put_right<PAIRS>(shares, i, j, first, second);
                    total += first + second;
                }
                const Vector shrink = power_of_2((at(peaks + j) - peak) * rate);
                for (int64_t d = 0; d < v.columns; d++) at(sums[d] + j) *= shrink;
                at(totals + j) = at(totals + j) * shrink + total, at(peaks + j) = peak;
            }
            multiply<PAIRS, true>(from(sums), from(values, key / BLOCK * round_up(v.columns, 16)), from(shares), v.columns,
                                  BLOCK, depth_of<PAIRS>(std::min(BLOCK, k.rows - key)));
        });
        for (int64_t i = 0; i < std::min(BLOCK, q.rows - query); i++)
            softmaxes[query + i] = peaks[i], softmaxes[q.rows + query + i] = std::log2(totals[i]);
        for (float& total : totals) total = 1 / total;
        write_turned(out.part(query, BLOCK), sums, totals);
    }
}

template <bool PAIRS>
void backward_head(View q, View k, View v, View d_out, View d_q, View d_k, View d_v, const float* softmaxes,
                   const float* dots, float scale, Mask mask) {
    const int64_t length = round_up(k.rows, BLOCK);
    const Matrix keys = padded<PAIRS, false>(k, length, k.columns), values = padded<PAIRS, false>(v, length, v.columns);
    const Matrix turned_keys = turned_blocks<PAIRS>(k), d_keys(length, k.columns), d_values(length, v.columns);
    const Matrix scores(BLOCK, BLOCK), d_scores(BLOCK, BLOCK), d_queries(q.columns, BLOCK), d_right(BLOCK, BLOCK);
    const Matrix shares(BLOCK, depth_of<PAIRS>(BLOCK)), d_left(BLOCK, depth_of<PAIRS>(BLOCK));
    const float rate = scale * LOG2_E;
    float scales[BLOCK];
    d_keys.clear(), d_values.clear(), std::fill_n(scales, BLOCK, scale);
    for (int64_t query = 0; query < q.rows; query += BLOCK) {
        const View own = q.part(query, BLOCK), own_errors = d_out.part(query, BLOCK);
        const Matrix queries = padded<PAIRS, true>(own.turned(), q.columns, BLOCK), query_rows = right_factor<PAIRS>(own);
        const Matrix errors = padded<PAIRS, true>(own_errors.turned(), v.columns, BLOCK);
        const Matrix error_rows = right_factor<PAIRS>(own_errors);
        float peaks[BLOCK] = {}, shifts[BLOCK] = {}, means[BLOCK] = {};
        std::copy_n(softmaxes + query, own.rows, peaks), std::copy_n(softmaxes + q.rows + query, own.rows, shifts);
        std::copy_n(dots + query, own.rows, means);
        d_queries.clear();
        mask.each_block(query, [&](int64_t key, bool sees_all) {
            multiply<PAIRS, false>(from(scores), from(keys, key), from(queries), BLOCK, BLOCK, keys.columns);
            if (!sees_all) mask.hide(scores, key, query);
            multiply<PAIRS, false>(from(d_scores), from(values, key), from(errors), BLOCK, BLOCK, values.columns);
            for (int64_t j = 0; j < BLOCK; j += LANES) {
                const Vector peak = at(peaks + j), shift = at(shifts + j), mean = at(means + j);
                auto gradient = [&](int64_t i) __attribute__((always_inline)) {
                    const Vector share = power_of_2((at(scores[i] + j) - peak) * rate - shift);
                    const Vector d_score = share * (at(d_scores[i] + j) - mean);
                    put_left<PAIRS>(shares, i, j, share), put_left<PAIRS>(d_left, i, j, d_score);
                    return d_score;
                };
                for (int64_t i = 0; i < BLOCK; i += 2) put_right<PAIRS>(d_right, i, j, gradient(i), gradient(i + 1));
            }
            multiply<PAIRS, true>(from(d_values, key), from(shares), from(error_rows), BLOCK, v.columns, error_rows.rows);
            multiply<PAIRS, true>(from(d_keys, key), from(d_left), from(query_rows), BLOCK, k.columns, query_rows.rows);
            multiply<PAIRS, true>(from(d_queries), from(turned_keys, key / BLOCK * round_up(k.columns, 16)), from(d_right),
                                  k.columns, BLOCK, depth_of<PAIRS>(std::min(BLOCK, k.rows - key)));
        });
        write_turned(d_q.part(query, BLOCK), d_queries, scales);
    }
    for (int64_t key = 0; key < k.rows; key++) {
        for (int64_t d = 0; d < k.columns; d += LANES) d_k.set(key, d, at(d_keys[key] + d) * scale);
        for (int64_t d = 0; d < v.columns; d += LANES) d_v.set(key, d, at(d_values[key] + d));
    }
}

Mask mask_of(int64_t task, Tensor* q, Tensor* k, Tensor* ids, const int64_t* reach) {
    return {reach[0], reach[1], reach[2], q->sizes[1], k->sizes[1], ids_of(ids, task / q->sizes[2]), {}};
}

}  // namespace

// Tensors are [batch, length, heads, dim], and `reach` is the start of a Mask. softmaxes is [batch, heads, 2, length]:
// each query's highest unscaled score, and the logarithm in base 2 of its denominator once that score is taken off.
extern "C" void attend(int threads, Tensor* out, Tensor* softmaxes, Tensor* q, Tensor* k, Tensor* v, Tensor* ids,
                       Tensor* sinks, const int64_t* reach, double scale) {
    each_head(threads, q, [&](auto pairs, auto of, int64_t task) {
        const Mask mask = mask_of(task, q, k, ids, reach);
        const float sink = sinks ? reinterpret_cast<float*>(sinks->data)[task % q->sizes[2]] : -INFINITY;
        forward_head<pairs>(of(q), of(k), of(v), of(out), (float*)softmaxes->data + 2 * task * q->sizes[1], sink, scale, mask);
    });
}

// dots, [batch, heads, length], holds each row of out times its gradient. d_k and d_v have a head for each of q's.
extern "C" void attend_backward(int threads, Tensor* d_q, Tensor* d_k, Tensor* d_v, Tensor* q, Tensor* k, Tensor* v,
                                Tensor* ids, Tensor* d_out, Tensor* softmaxes, Tensor* dots, const int64_t* reach,
                                double scale) {
    each_head(threads, q, [&](auto pairs, auto of, int64_t task) {
        const Mask mask = mask_of(task, q, k, ids, reach);
        backward_head<pairs>(of(q), of(k), of(v), of(d_out), of(d_q), of(d_k), of(d_v),
                             (float*)softmaxes->data + 2 * task * q->sizes[1], (float*)dots->data + task * q->sizes[1], scale, mask);
    });
}
