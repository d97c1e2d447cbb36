// Elementwise work for which torch, compiled or not, takes many passes over memory.

#include "tiles.h"

namespace {

// Calls `visit(back)` for each distance at which the convolution links a token to an earlier one of its document.
struct Links {
    const int64_t* ids;
    int64_t taps;
    template <class Visit> INLINE void of(int64_t token, Visit visit) const {
        for (int64_t back = 0; back < std::min(taps, token + 1); back++)
            if (!ids || ids[token] == ids[token - back]) visit(back);
    }
    INLINE Vector sum(View x, View weights, int64_t token, int64_t d) const {
        Vector total = {};
        of(token, [&](int64_t back) { total += x.get(token - back, d) * weights.get(back, d); });
        return total;
    }
};

INLINE Vector sigmoid(Vector x) {
    const Vector small = power_of_2((x < 0 ? x : -x) * LOG2_E);
    return (x < 0 ? small : 1) / (1 + small);
}

}  // namespace

// SiLU of a causal convolution. All are [batch, length or distance, heads, dim], and `ids` is [batch, length] or null.
extern "C" void convolve(int threads, Tensor* out, Tensor* x, Tensor* taps, Tensor* ids) {
    each_head(threads, x, [&](auto, auto of, int64_t task) {
        const Links links{ids_of(ids, task / x->sizes[2]), taps->sizes[1]};
        const View own = of(x), weights = of(taps), to = of(out);
        for (int64_t token = 0; token < own.rows; token++)
            for (int64_t d = 0; d < own.columns; d += LANES) {
                const Vector total = links.sum(own, weights, token, d);
                to.set(token, d, total * sigmoid(total));
            }
    });
}

extern "C" void convolve_backward(int threads, Tensor* d_x, Tensor* d_taps, Tensor* x, Tensor* taps, Tensor* ids,
                                  Tensor* d_out) {
    each_head(threads, x, [&](auto, auto of, int64_t task) {
        const Links links{ids_of(ids, task / x->sizes[2]), taps->sizes[1]};
        const View own = of(x), weights = of(taps), given = of(d_out), to = of(d_x);
        int64_t ring = 1;  // The gradients of the tokens that later ones have reached, but that are not yet complete.
        while (ring < links.taps) ring *= 2;
        const Matrix open(ring, own.columns), d_weights(links.taps, own.columns);
        open.clear(), d_weights.clear();
        for (int64_t token = own.rows - 1; token >= 0; token--)
            for (int64_t d = 0; d < own.columns; d += LANES) {
                const Vector total = links.sum(own, weights, token, d), gate = sigmoid(total);
                const Vector d_total = given.get(token, d) * gate * (1 + total * (1 - gate));
                links.of(token, [&](int64_t back) {
                    at(open[(token - back) & (ring - 1)] + d) += d_total * weights.get(back, d);
                    at(d_weights[back] + d) += d_total * own.get(token - back, d);
                });
                to.set(token, d, std::exchange(at(open[token & (ring - 1)] + d), Vector{}));
            }
        for (int64_t back = 0; back < links.taps; back++)
            for (int64_t d = 0; d < own.columns; d += LANES) of(d_taps).set(back, d, d_weights(back, d));
    });
}

// In place, on [1, rows, a multiple of 16]. `found` gets each row's probability at its label, in float32.
extern "C" void softmax_at(int threads, Tensor* found, Tensor* logits, Tensor* labels) {
    const View all = logits->matrix();
#pragma omp parallel num_threads(threads)
    {
        const Matrix powers(1, all.columns);
#pragma omp for schedule(dynamic, 8)
        for (int64_t row = 0; row < all.rows; row++) {
            const View own = all.part(row, 1);
            Vector peaks = own.get(0, 0), totals = {};
            for (int64_t j = 0; j < own.columns; j += LANES) peaks = higher(own.get(0, j), peaks);
            float peak = peaks[0];
            for (int64_t lane = 1; lane < LANES; lane++) peak = std::max(peak, peaks[lane]);
            for (int64_t j = 0; j < own.columns; j += LANES)
                totals += at(powers[0] + j) = power_of_2((own.get(0, j) - peak) * LOG2_E);
            const float total = sum_of(totals);
            for (int64_t j = 0; j < own.columns; j += LANES) own.set(0, j, powers(0, j) * (1 / total));
            reinterpret_cast<float*>(found->data)[row] =
                powers[0][reinterpret_cast<int64_t*>(labels->data)[row]] / total;
        }
    }
}

// out[i] = the sum over j of weights[i, j] source[index[i, j]]. Matrices are [1, rows, columns], and weights are
// float32 or null. With `other`, dots[i, j] is the product of other[i] and that row of the source.
extern "C" void mix_rows(int threads, Tensor* out, Tensor* dots, Tensor* source, Tensor* index, Tensor* weights,
                         Tensor* other) {
    const View to = out->matrix(), all = source->matrix();
    const int64_t count = index->sizes[1];
#pragma omp parallel for schedule(dynamic, 64) num_threads(threads)
    for (int64_t i = 0; i < to.rows; i++) {
        const int64_t* rows = reinterpret_cast<int64_t*>(index->data) + i * count;
        const float* factors = weights ? reinterpret_cast<float*>(weights->data) + i * count : nullptr;
        for (int64_t d = 0; d < to.columns; d += LANES) {
            Vector total = {};
            for (int64_t j = 0; j < count; j++) total += all.get(rows[j], d) * (factors ? factors[j] : 1.f);
            to.set(i, d, total);
        }
        for (int64_t j = 0; other && j < count; j++) {
            const View others = other->matrix();
            Vector total = {};
            for (int64_t d = 0; d < to.columns; d += LANES) total += all.get(rows[j], d) * others.get(i, d);
            reinterpret_cast<float*>(dots->data)[i * count + j] = sum_of(total);
        }
    }
}
