// What the kernels share: copying matrices into the order in which a product reads them, and that product.
//
// A copy consists of 32-bit words. A word is a float or, with PAIRS, two bfloat16 values that are neighbours along the
// dimension that a product sums over. Sums are always float32.

#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <utility>

#if defined(__AVX512F__)
#include <immintrin.h>
constexpr int64_t LANES = 16, TILE = 4;  // A tile of 6 rows by TILE vectors takes three quarters of the registers.
#elif defined(__AVX__)
constexpr int64_t LANES = 8, TILE = 2;
#elif defined(__aarch64__)
constexpr int64_t LANES = 4, TILE = 4;
#else
constexpr int64_t LANES = 4, TILE = 2;
#endif

typedef float Vector __attribute__((vector_size(4 * LANES), may_alias, aligned(4)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES), may_alias, aligned(2)));

#define INLINE [[gnu::always_inline]] inline
#define UNROLLED _Pragma("GCC unroll 16")

constexpr int64_t parts(int64_t count, int64_t size) { return (count + size - 1) / size; }
constexpr int64_t round_up(int64_t count, int64_t size) { return parts(count, size) * size; }
INLINE Vector& at(float* place) { return *reinterpret_cast<Vector*>(place); }
INLINE Vector load(const float* place) { return *reinterpret_cast<const Vector*>(place); }
INLINE Vector load(const uint16_t* place) {
#if defined(__AVX512F__)
    return (Vector)((Bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)place)) << 16);
#else
    return (Vector)(__builtin_convertvector(*reinterpret_cast<const Halves*>(place), Bits) << 16);
#endif
}

#if defined(__AVX512BF16__)
constexpr bool HAS_PAIRS = true;
INLINE Halves narrow(Vector x) { return (Halves)_mm512_cvtneps_pbh(x); }
INLINE Vector join(Vector first, Vector second) { return (Vector)_mm512_cvtne2ps_pbh(second, first); }
INLINE Vector add_pairs(Vector sum, Vector a, Vector b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
INLINE Vector zip(Vector low, Vector high) {
    const Bits lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Vector)_mm512_permutexvar_epi16((__m512i)(lanes | (lanes + 16) << 16), (__m512i)join(low, high));
}
#else
constexpr bool HAS_PAIRS = false;
INLINE Halves narrow(Vector x) {
    const Bits bits = (Bits)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
    return __builtin_convertvector((x == x ? rounded : bits | 0x400000) >> 16, Halves);
}
Vector join(Vector, Vector), zip(Vector, Vector), add_pairs(Vector, Vector, Vector);  // Only PAIRS would call them.
#endif

// Runs `work` with PAIRS as a constant.
template <class Work> void with_pairs(bool bfloat16, Work work) {
    bfloat16 ? work(std::bool_constant<HAS_PAIRS>()) : work(std::false_type());
}

// 2^x for x up to 0, by a Taylor series. It is 0 below 2^-64, which keeps slow subnormal numbers out of the products.
INLINE Vector power_of_2(Vector x) {
    const Vector rounded = x + 12582912.f, f = x - (rounded - 12582912.f);  // The sum's low bits hold round(x).
    Vector series = f * 1.52527338e-5f + 1.54035304e-4f;
    UNROLLED for (float term : {1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f, 2.40226507e-1f, 6.93147181e-1f, 1.f})
        series = series * f + term;
    return x < -64.f ? Vector{} : series * (Vector)(((Bits)rounded + 127) << 23);
}
constexpr float LOG2_E = 1.44269504089f;
INLINE float sum_of(Vector x) {
    float total = 0;
    UNROLLED for (int64_t lane = 0; lane < LANES; lane++) total += x[lane];
    return total;
}
INLINE Vector higher(Vector a, Vector b) { return a > b ? a : b; }

// A matrix of float32 or bfloat16 in others' memory. `down` or `across` is 1, and in one that is written to, `across`.
struct View {
    char* data;
    int64_t itemsize, rows, columns, down, across;

    char* place(int64_t row, int64_t column) const { return data + (row * down + column * across) * itemsize; }
    View turned() const { return {data, itemsize, columns, rows, across, down}; }
    View part(int64_t row, int64_t most_rows, int64_t column = 0, int64_t most_columns = INT64_MAX) const {
        return {place(row, column),
                itemsize,
                std::min(most_rows, rows - row),
                std::min(most_columns, columns - column),
                down,
                across};
    }
    INLINE Vector get(int64_t row, int64_t column) const {  // With zeros past the last column.
        const char* from = place(row, column);
        Vector padded;
        if (column + LANES > columns) {
            padded = Vector{};
            from = (char*)std::memcpy(&padded, from, std::max<int64_t>(columns - column, 0) * itemsize);
        }
        return itemsize == 4 ? load((const float*)from) : load((const uint16_t*)from);
    }
    INLINE void set(int64_t row, int64_t column, Vector value) const {  // What lies outside is dropped.
        if (row >= rows || column >= columns) return;
        Vector whole;
        char* to = column + LANES > columns ? (char*)&whole : place(row, column);
        if (itemsize == 4) at((float*)to) = value;
        else *reinterpret_cast<Halves*>(to) = narrow(value);
        if (column + LANES > columns) std::memcpy(place(row, column), to, (columns - column) * itemsize);
    }
};

// A tensor of up to four dimensions, as library.py passes it.
struct Tensor {
    char* data;
    int64_t itemsize, sizes[4], strides[4];

    View matrix(int64_t index = 0) const {  // Of [matrices, rows, columns].
        return {data + index * strides[0] * itemsize, itemsize, sizes[1], sizes[2], strides[1], strides[2]};
    }
    View head(int64_t sequence, int64_t head) const {  // Of [batch, length, heads, dim].
        return {
            data + (sequence * strides[0] + head * strides[2]) * itemsize, itemsize, sizes[1], sizes[3], strides[1], 1};
    }
};

inline const int64_t* ids_of(const Tensor* ids, int64_t sequence) {  // Of [batch, length], or null.
    return ids ? (int64_t*)ids->data + sequence * ids->strides[0] : nullptr;
}

// Words of our own, not initialised, with room for whole vectors in both directions.
struct Matrix {
    struct alignas(64) Line {
        float values[16];
    };
    int64_t rows, columns, stride;
    std::unique_ptr<Line[]> lines;

    Matrix(int64_t rows, int64_t columns)
        : rows(rows),
          columns(columns),
          stride(round_up(columns, 16)),
          lines(new Line[round_up(rows, 16) * stride / 16]) {}
    float* operator[](int64_t row) const { return reinterpret_cast<float*>(lines.get()) + row * stride; }
    INLINE Vector operator()(int64_t row, int64_t column) const { return load((*this)[row] + column); }
    operator View() const { return {(char*)lines.get(), 4, rows, columns, stride, 1}; }
    View turned() const { return View(*this).turned(); }
    void clear() const { std::memset(lines.get(), 0, round_up(rows, 16) * stride * 4); }
};

template <int HALF, size_t... LANE> INLINE Vector interleave(Vector a, Vector b, std::index_sequence<LANE...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (LANE % 2 * LANES + LANE / 2 + HALF * LANES / 2)...);
#else
    return __builtin_shuffle(a, b, Bits{(LANE % 2 * LANES + LANE / 2 + HALF * LANES / 2)...});
#endif
}

INLINE void transpose(Vector (&square)[LANES]) {
    UNROLLED for (int64_t done = 1; done < LANES; done *= 2) {
        Vector next[LANES];
        UNROLLED for (int64_t i = 0; i < LANES / 2; i++) {
            next[2 * i] = interleave<0>(square[i], square[i + LANES / 2], std::make_index_sequence<LANES>());
            next[2 * i + 1] = interleave<1>(square[i], square[i + LANES / 2], std::make_index_sequence<LANES>());
        }
        UNROLLED for (int64_t i = 0; i < LANES; i++) square[i] = next[i];
    }
}

// LANES words from a line, or with ZIP from two lines.
template <bool PAIRS, bool ZIP, class T> INLINE Vector words(const T* line, int64_t down) {
    if constexpr (!PAIRS) return load(line);
    else if constexpr (ZIP && sizeof(T) == 2) return (Vector)((Bits)load(line) >> 16 | (Bits)load(line + down));
    else if constexpr (ZIP) return zip(load(line), load(line + down));
    else if constexpr (sizeof(T) == 2) return load((const float*)line);
    else return join(load(line), load(line + LANES));
}

template <bool PAIRS, bool ZIP, bool TURN, class T>
[[gnu::noinline]] void pack_lines(float* out, int64_t stride, int64_t panel, const View from) {
    constexpr int64_t STEP = 1 + (PAIRS && ZIP), HEIGHT = LANES * STEP, WIDTH = LANES * (1 + (PAIRS && !ZIP));
    for (int64_t row = 0; row < from.rows; row += HEIGHT)
        for (int64_t column = 0; column < from.columns; column += WIDTH) {
            const T* source = (const T*)from.data + row * from.down + column;
            int64_t down = from.down;
            T padded[HEIGHT * WIDTH];
            if (row + HEIGHT > from.rows || column + WIDTH > from.columns) {
                std::fill_n(padded, HEIGHT * WIDTH, T());
                for (int64_t i = 0; i < std::min(HEIGHT, from.rows - row); i++)
                    std::copy_n(source + i * down, std::min(WIDTH, from.columns - column), padded + i * WIDTH);
                source = padded, down = WIDTH;
            }
            Vector square[LANES];
            UNROLLED for (int64_t i = 0; i < LANES; i++) {
                square[i] = words<PAIRS, ZIP>(source + i * STEP * down, down);
                UNROLLED for (int64_t line = 0; line < STEP; line++)
                    UNROLLED for (int64_t ahead = 0; ahead < WIDTH; ahead += 64 / sizeof(T))
                        __builtin_prefetch(source + (HEIGHT + i * STEP + line) * down + ahead, 0, 2);
            }
            int64_t to_row = row / HEIGHT * LANES, to_column = column / WIDTH * LANES;
            if (TURN) transpose(square), std::swap(to_row, to_column);
            float* to = out + to_row * stride + to_column / (TILE * LANES) * panel + to_column % (TILE * LANES);
            UNROLLED for (int64_t i = 0; i < LANES; i++) at(to + i * stride) = square[i];
        }
}

// The left factor, as [row, word], or the RIGHT one, as [word, column]. It is padded with zeros to whole vectors.
// In the copy, rows are `stride` apart, and the groups of a tile's columns are `panel` apart.
template <bool PAIRS, bool RIGHT> void pack(float* out, int64_t stride, View from, int64_t panel = TILE * LANES) {
    const bool turn = from.across != 1;
    from = turn ? from.turned() : from;
    auto copy = [&](auto element) {
        turn ? pack_lines<PAIRS, !RIGHT, true, decltype(element)>(out, stride, panel, from)
             : pack_lines<PAIRS, RIGHT, false, decltype(element)>(out, stride, panel, from);
    };
    from.itemsize == 4 ? copy(float()) : copy(uint16_t());
}

template <bool PAIRS> constexpr int64_t depth_of(int64_t count) { return parts(count, 1 + PAIRS); }

template <bool PAIRS> Matrix left_factor(View from) {
    Matrix copy(from.rows, depth_of<PAIRS>(from.columns));
    pack<PAIRS, false>(copy[0], copy.stride, from);
    return copy;
}

template <bool PAIRS> Matrix right_factor(View from) {
    Matrix copy(depth_of<PAIRS>(from.rows), from.columns);
    pack<PAIRS, true>(copy[0], copy.stride, from);
    return copy;
}

struct Words { float* data; int64_t stride; };

// One tile of a product, which `finish(row, column, sums)` takes from the registers.
template <bool PAIRS, int64_t ROWS, int64_t VECTORS, class Finish>
[[gnu::noinline]] void tile(Words a, Words b, int64_t depth, const Finish& given) {
    Vector sums[ROWS][VECTORS] = {};
    for (int64_t k = 0; k < depth; k++)
        UNROLLED for (int64_t i = 0; i < ROWS; i++) {
            uint32_t word;
            std::memcpy(&word, a.data + i * a.stride + k, 4);
            const Vector left = (Vector)(Bits{} + word);
            UNROLLED for (int64_t j = 0; j < VECTORS; j++) {
                const Vector right = load(b.data + k * b.stride + j * LANES);
                if constexpr (PAIRS) sums[i][j] = add_pairs(sums[i][j], left, right);
                else sums[i][j] += left * right;
            }
        }
    const Finish finish = given;  // A copy, which no store can change.
    UNROLLED for (int64_t i = 0; i < ROWS; i++)
        UNROLLED for (int64_t j = 0; j < VECTORS; j++) finish(i, j * LANES, sums[i][j]);
}

template <bool ADD> struct Into {
    Words out;
    INLINE void operator()(int64_t row, int64_t column, Vector sums) const {
        Vector& place = at(out.data + row * out.stride + column);
        place = ADD ? place + sums : sums;
    }
};

// out = or += a b, for factors that stay in the caches. Rows are rounded up to 4, and columns to whole vectors.
template <bool PAIRS, bool ADD, int64_t VECTORS = TILE>
void multiply(Words out, Words a, Words b, int64_t rows, int64_t columns, int64_t depth) {
    for (; columns > (VECTORS - 1) * LANES; columns -= VECTORS * LANES) {
        for (int64_t row = 0; row < rows; row += 4)
            tile<PAIRS, 4, VECTORS>({a.data + row * a.stride, a.stride}, b, depth,
                                    Into<ADD>{{out.data + row * out.stride, out.stride}});
        out.data += VECTORS * LANES, b.data += VECTORS * LANES;
    }
    if constexpr (VECTORS > 1) multiply<PAIRS, ADD, VECTORS / 2>(out, a, b, rows, columns, depth);
}

inline Words from(const Matrix& matrix, int64_t row = 0, int64_t column = 0) { return {matrix[row] + column, matrix.stride}; }

// Gives each head of each sequence of `like` to one thread, with a way to find its part of a tensor.
template <class Work> void each_head(int threads, const Tensor* like, Work work) {
    const int64_t heads = like->sizes[2];
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t task = 0; task < like->sizes[0] * heads; task++) {
        auto of = [&](const Tensor* tensor) { return tensor->head(task / heads, task % heads / (heads / tensor->sizes[2])); };
        with_pairs(like->itemsize == 2, [&](auto pairs) { work(pairs, of, task); });
    }
}
