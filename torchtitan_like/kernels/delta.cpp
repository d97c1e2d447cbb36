// The gated delta rule, a head at a time, so that its state stays in the caches. nn/delta.py explains the steps.

#include <vector>

#include "tiles.h"

namespace {

constexpr int64_t CHUNK = 64;
constexpr float FORGOTTEN = -30, EPS = 1e-6;

// Sets each vector of a matrix to `value(row, column)`.
template <class Value> INLINE void assign(const Matrix& matrix, Value value) {
    for (int64_t row = 0; row < matrix.rows; row++)
        for (int64_t column = 0; column < matrix.columns; column += LANES)
            at(matrix[row] + column) = value(row, column);
}

template <class Value> INLINE Matrix make(int64_t rows, int64_t columns, Value value) {
    Matrix matrix(rows, columns);
    assign(matrix, value);
    return matrix;
}

Matrix read(View from) {  // A chunk, with zeros for tokens past the end.
    return make(CHUNK, from.columns, [&](int64_t i, int64_t j) { return i < from.rows ? from.get(i, j) : Vector{}; });
}

void write(View to, const Matrix& from) {
    for (int64_t row = 0; row < to.rows; row++)
        for (int64_t column = 0; column < to.columns; column += LANES) to.set(row, column, from(row, column));
}

Matrix scaled(const Matrix& x, const float* by_row) {
    return make(x.rows, x.columns, [&](int64_t i, int64_t j) { return x(i, j) * by_row[i]; });
}

float dot(const Matrix& a, const Matrix& b, int64_t row) {
    Vector sums = {};
    for (int64_t column = 0; column < a.columns; column += LANES) sums += a(row, column) * b(row, column);
    return sum_of(sums);
}

// Whether each of a vector's columns is at most `last`.
INLINE auto up_to(int64_t last, int64_t column) {
    Vector columns;
    UNROLLED for (int64_t lane = 0; lane < LANES; lane++) columns[lane] = lane;
    return columns <= float(last - column);
}

template <bool PAIRS, bool ADD = true> void add_product(const Matrix& out, View a, View b) {
    const Matrix left = left_factor<PAIRS>(a), right = right_factor<PAIRS>(b);
    multiply<PAIRS, ADD>(from(out), from(left), from(right), a.rows, b.columns, left.columns);
}

template <bool PAIRS> Matrix multiplied(View a, View b) {
    Matrix out(a.rows, b.columns);
    add_product<PAIRS, false>(out, a, b);
    return out;
}

struct Unit {  // Rows that are scaled to the squared length 1 / shrink.
    Matrix rows;
    float scales[CHUNK], shrink;

    Unit(View from, float shrink) : rows(read(from)), shrink(shrink) {
        for (int64_t i = 0; i < CHUNK; i++) scales[i] = 1 / std::sqrt((dot(rows, rows, i) + EPS) * shrink);
        assign(rows, [&](int64_t i, int64_t j) { return rows(i, j) * scales[i]; });
    }
    void write_gradient(View to, const Matrix& of_scaled) const {
        float along[CHUNK];
        for (int64_t i = 0; i < CHUNK; i++) along[i] = dot(of_scaled, rows, i) * shrink;
        assign(of_scaled, [&](int64_t i, int64_t j) { return (of_scaled(i, j) - rows(i, j) * along[i]) * scales[i]; });
        write(to, of_scaled);
    }
};

INLINE Vector decay(Vector logs) { return logs <= FORGOTTEN ? Vector{} : power_of_2(logs * LOG2_E); }
float& gate(View gates, int64_t token, int64_t which) { return *(float*)gates.place(token, which); }

struct Gates {  // Of one chunk, from its [tokens, 2]: g and beta.
    float strength[CHUNK] = {}, from_start[CHUNK], to_end[CHUNK], overall;
    float total[CHUNK], rest[CHUNK];  // The running sum of g in two parts, so that its differences lose no digits.

    explicit Gates(View gates) {
        double sum = 0;
        for (int64_t i = 0; i < CHUNK; i++)
            sum += i < gates.rows ? gate(gates, i, 0) : 0, total[i] = sum, rest[i] = sum - total[i];
        for (int64_t i = 0; i < gates.rows; i++) strength[i] = gate(gates, i, 1);
        for (int64_t i = 0; i < CHUNK; i += LANES)
            at(from_start + i) = decay(load(total + i)), at(to_end + i) = left_at(CHUNK - 1, i);
        overall = from_start[CHUNK - 1];
    }
    Vector left_at(int64_t i, int64_t j) const {  // Of the updates from j on.
        return decay((total[i] - load(total + j)) + (rest[i] - load(rest + j)));
    }
    Matrix between() const {
        return make(CHUNK, CHUNK, [&](int64_t i, int64_t j) { return up_to(i, j) ? left_at(i, j) : 0; });
    }
    template <bool PAIRS> Matrix next_state(const Matrix& state, const Matrix& k, const Matrix& updates) const {
        Matrix next = make(state.rows, state.columns, [&](int64_t i, int64_t j) { return state(i, j) * overall; });
        add_product<PAIRS>(next, k.turned(), scaled(updates, to_end));
        return next;
    }
};

Matrix times(Matrix a, const Matrix& b) {
    assign(a, [&](int64_t i, int64_t j) { return a(i, j) * b(i, j); });
    return a;
}

Matrix scaled_columns(Matrix x, const float* by_column) {
    assign(x, [&](int64_t i, int64_t j) { return x(i, j) * load(by_column + j); });
    return x;
}

Matrix zeros(int64_t rows, int64_t columns) {
    return make(rows, columns, [](int64_t, int64_t) { return Vector{}; });
}

// Of the identity plus what `system` has below its diagonal.
Matrix inverse_of(const Matrix& system) {
    Matrix inverse(CHUNK, CHUNK);
    for (int64_t i = 0; i < CHUNK; i++) {
        Vector row[CHUNK / LANES] = {};
        for (int64_t earlier = 0; earlier < i; earlier++) UNROLLED for (int64_t j = 0; j < CHUNK / LANES; j++) row[j] -= system[i][earlier] * inverse(earlier, j * LANES);
        std::memcpy(inverse[i], row, sizeof(row));
        inverse[i][i] = 1;
    }
    return inverse;
}

// An update is beta times a residual. It is the residuals that are kept, since beta's gradient needs them where it is 0.
template <bool PAIRS> void forward_head(View qs, View ks, View vs, View gates, View outs, View kept_residuals, View inverses) {
    Matrix state = zeros(ks.columns, vs.columns);
    for (int64_t first = 0; first < qs.rows; first += CHUNK) {
        auto own = [&](View whole) { return whole.part(first, CHUNK); };
        const Gates c(own(gates));
        const Matrix q = Unit(own(qs), qs.columns).rows, k = Unit(own(ks), 1).rows, v = read(own(vs));
        const Matrix between = c.between(), recalled = multiplied<PAIRS>(k, state);
        const Matrix inverse = times(inverse_of(scaled_columns(multiplied<PAIRS>(k, k.turned()), c.strength)), between);
        assign(v, [&](int64_t i, int64_t j) { return v(i, j) - c.from_start[i] * recalled(i, j); });
        const Matrix residuals = multiplied<PAIRS>(inverse, v), updates = scaled(residuals, c.strength);
        const Matrix out = scaled(multiplied<PAIRS>(q, state), c.from_start);
        add_product<PAIRS>(out, times(multiplied<PAIRS>(q, k.turned()), between), updates);
        state = c.next_state<PAIRS>(state, k, updates);
        write(own(outs), out), write(own(kept_residuals), residuals), write(own(inverses), inverse);
    }
}

// A token's g acts on every pair of a write before it and a read from it on.
void write_decay_gradient(View d_gates, const Matrix& pairs, const float* reads, const float* writes, float of_state) {
    float by_write[CHUNK] = {}, later_reads = 0;
    for (int64_t token = CHUNK - 1; token >= 0; token--) {
#pragma omp simd
        for (int64_t j = 0; j < CHUNK; j++) by_write[j] += pairs[token][j];
        float total = later_reads += reads[token];
        for (int64_t j = 0; j < token; j++) total += by_write[j] + writes[j];
        if (token < d_gates.rows) gate(d_gates, token, 0) = total + of_state;
    }
}

template <bool PAIRS>
void backward_head(View qs, View ks, View gates, View kept_residuals, View inverses, View d_outs, View d_qs, View d_ks,
                   View d_vs, View d_gates) {
    int64_t first = 0;
    auto own = [&](View whole) { return whole.part(first, CHUNK); };
    std::vector<Matrix> states;
    for (states.push_back(zeros(ks.columns, d_vs.columns)); first + CHUNK < qs.rows; first += CHUNK) {
        const Gates c(own(gates));
        states.push_back(c.next_state<PAIRS>(states.back(), Unit(own(ks), 1).rows, scaled(read(own(kept_residuals)), c.strength)));
    }
    const Matrix d_state = zeros(ks.columns, d_vs.columns);
    for (; first >= 0; first -= CHUNK) {
        const Gates c(own(gates));
        const Unit unit_q(own(qs), qs.columns), unit_k(own(ks), 1);
        const Matrix &q = unit_q.rows, &k = unit_k.rows, &state = states[first / CHUNK], between = c.between();
        const Matrix residuals = read(own(kept_residuals)), updates = scaled(residuals, c.strength);
        const Matrix d_out = read(own(d_outs)), d_read = scaled(d_out, c.from_start);
        const Matrix scores = times(multiplied<PAIRS>(q, k.turned()), between);

        const Matrix of_updates = scaled(multiplied<PAIRS>(k, d_state), c.to_end);
        add_product<PAIRS>(of_updates, scores.turned(), d_out);
        const Matrix d_v = multiplied<PAIRS>(read(own(inverses)).turned(), scaled(of_updates, c.strength));
        const Matrix d_recalled = make(CHUNK, d_v.columns, [&](int64_t i, int64_t j) { return -c.from_start[i] * d_v(i, j); });
        const Matrix d_q = multiplied<PAIRS>(d_read, state.turned()), d_k = multiplied<PAIRS>(d_recalled, state.turned());
        const Matrix d_k_written = scaled(multiplied<PAIRS>(updates, d_state.turned()), c.to_end);

        float reads[CHUNK], writes[CHUNK], d_overall = 0;
        for (int64_t i = 0; i < CHUNK; i++) reads[i] = dot(q, d_q, i) + dot(k, d_k, i), writes[i] = dot(k, d_k_written, i);
        for (int64_t i = 0; i < state.rows; i++) d_overall += dot(state, d_state, i);
        assign(d_state, [&](int64_t i, int64_t j) { return d_state(i, j) * c.overall; });
        add_product<PAIRS>(d_state, q.turned(), d_read), add_product<PAIRS>(d_state, k.turned(), d_recalled);

        const Matrix d_scores = multiplied<PAIRS>(d_out, updates.turned()), d_system = multiplied<PAIRS>(d_v, residuals.turned());
        const Matrix pairs = multiplied<PAIRS>(k, k.turned());
        assign(d_system, [&](int64_t i, int64_t j) { return up_to(i - 1, j) ? -d_system(i, j) * between(i, j) : 0; });
        float through_later[CHUNK] = {};  // What each beta does to the later residuals of its chunk.
        for (int64_t i = 1; i < CHUNK; i++)
            for (int64_t j = 0; j < CHUNK; j += LANES) at(through_later + j) += pairs(i, j) * d_system(i, j);
        assign(d_system, [&](int64_t i, int64_t j) { return d_system(i, j) * load(c.strength + j); });
        assign(pairs, [&](int64_t i, int64_t j) { return pairs(i, j) * d_system(i, j) + scores(i, j) * d_scores(i, j); });
        write_decay_gradient(own(d_gates), pairs, reads, writes, d_overall * c.overall);
        for (int64_t i = 0; i < own(d_gates).rows; i++)
            gate(own(d_gates), i, 1) = dot(of_updates, residuals, i) + through_later[i];

        assign(d_scores, [&](int64_t i, int64_t j) { return d_scores(i, j) * between(i, j); });
        assign(d_k, [&](int64_t i, int64_t j) { return d_k(i, j) + d_k_written(i, j); });
        const Matrix mirrored = left_factor<false>(d_system.turned());
        assign(d_system, [&](int64_t i, int64_t j) { return d_system(i, j) + mirrored(i, j); });
        add_product<PAIRS>(d_q, d_scores, k), add_product<PAIRS>(d_k, d_scores.turned(), q), add_product<PAIRS>(d_k, d_system, k);
        unit_q.write_gradient(own(d_qs), d_q), unit_k.write_gradient(own(d_ks), d_k), write(own(d_vs), d_v);
    }
}

}  // namespace

// All are [batch, length, heads, ...]. The gates are float32, and the inverses are CHUNK wide.
extern "C" void delta_rule(int threads, Tensor* out, Tensor* residuals, Tensor* inverses, Tensor* q, Tensor* k, Tensor* v,
                           Tensor* gates) {
    each_head(threads, out, [&](auto pairs, auto of, int64_t) {
        forward_head<pairs>(of(q), of(k), of(v), of(gates), of(out), of(residuals), of(inverses));
    });
}

extern "C" void delta_rule_backward(int threads, Tensor* d_q, Tensor* d_k, Tensor* d_v, Tensor* d_gates, Tensor* q,
                                    Tensor* k, Tensor* gates, Tensor* residuals, Tensor* inverses, Tensor* d_out) {
    each_head(threads, d_v, [&](auto pairs, auto of, int64_t) {
        backward_head<pairs>(of(q), of(k), of(gates), of(residuals), of(inverses), of(d_out), of(d_q), of(d_k), of(d_v),
                             of(d_gates));
    });
}
