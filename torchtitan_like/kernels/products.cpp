// Large matrix products. Either factor may be transposed, and each matrix may be float32 or bfloat16.
//
// The order of an element's sum depends only on the sum's length, never on the threads or on the other rows.

#include <vector>

#include "tiles.h"

namespace {

constexpr int64_t ROWS = 6, PANEL = TILE * LANES;
constexpr int64_t DEPTH = 256, WIDTH = 512, HEIGHT = 96;  // Of the copies, in words. Together they fit a core's cache.
constexpr int64_t TASK_ROWS = 1536;

struct Task {
    View out, a, b, addend = {};
};

struct Finish {
    View earlier, out;  // The first has no data at the start of a sum.
    [[gnu::noinline]] void operator()(int64_t row, int64_t column, Vector sums) const {
        if (row >= out.rows || column >= out.columns) return;
        out.set(row, column, earlier.data ? earlier.get(row, column) + sums : sums);
    }
};

template <class Earlier, class Out> struct FinishWhole {
    View earlier, out;
    INLINE void operator()(int64_t row, int64_t column, Vector sums) const {
        if constexpr (!std::is_void_v<Earlier>) sums += load((Earlier*)earlier.data + row * earlier.down + column);
        Out* place = (Out*)out.data + row * out.down + column;
        if constexpr (sizeof(Out) == 2) *reinterpret_cast<Halves*>(place) = narrow(sums);
        else at(place) = sums;
    }
};

template <bool PAIRS> void one_tile(Words a, Words b, int64_t depth, View earlier, View out) {
    for (int64_t row = 0; row < out.rows; row++)
        for (int64_t column = 0; column < out.columns; column += 16) {
            __builtin_prefetch(out.place(row, column), 1);
            if (earlier.data) __builtin_prefetch(earlier.place(row, column));
        }
    auto run = [&](auto finish) { tile<PAIRS, ROWS, TILE>(a, b, depth, finish); };
    auto run_whole = [&](auto element) {
        if (!earlier.data) run(FinishWhole<void, decltype(element)>{earlier, out});
        else if (earlier.itemsize == 4) run(FinishWhole<float, decltype(element)>{earlier, out});
        else run(FinishWhole<uint16_t, decltype(element)>{earlier, out});
    };
    if (out.rows < ROWS || out.columns < PANEL) run(Finish{earlier, out});
    else out.itemsize == 4 ? run_whole(float()) : run_whole(uint16_t());
}

template <bool PAIRS> void run(const Task& task) {
    static thread_local Matrix left(HEIGHT, DEPTH + 16), right(WIDTH / PANEL * DEPTH, PANEL),
        wide(TASK_ROWS, WIDTH + 16);
    const View out = task.out, partial = out.itemsize == 4 ? out : View(wide).part(0, out.rows, 0, out.columns);
    const int64_t length = task.a.columns, passes = std::max<int64_t>(1, parts(depth_of<PAIRS>(length), DEPTH));
    const int64_t step = round_up(parts(length, passes), LANES * (1 + PAIRS));
    for (int64_t pass = 0; pass < passes; pass++) {
        const View b = task.b.part(pass * step, step), to = pass == passes - 1 ? out : partial;
        pack<PAIRS, true>(right[0], right.stride, b, DEPTH * right.stride);  // Without AVX, that is more than PANEL.
        for (int64_t top = 0; top < out.rows; top += HEIGHT) {
            pack<PAIRS, false>(left[0], left.stride, task.a.part(top, HEIGHT, pass * step, step));
            for (int64_t row = top; row < std::min(top + HEIGHT, out.rows); row += ROWS)
                for (int64_t column = 0; column < out.columns; column += PANEL)
                    one_tile<PAIRS>(from(left, row - top), from(right, column / PANEL * DEPTH), depth_of<PAIRS>(b.rows),
                                    (pass ? partial : task.addend).part(row, ROWS, column, PANEL),
                                    to.part(row, ROWS, column, PANEL));
        }
    }
}

// Cuts a product into equal tasks that fit the copies, and into a multiple of `threads` of them if it can.
void cut(std::vector<Task>& tasks, Task whole, int threads) {
    const int64_t rows = whole.out.rows, columns = whole.out.columns;
    if (!rows || !columns) return;
    int64_t down = parts(rows, TASK_ROWS), across = parts(columns, WIDTH);
    while (down * across < 8 * threads && down * across % threads && rows * columns > down * across * 4096)
        (rows / down >= columns / across ? down : across)++;
    const int64_t height = round_up(parts(rows, down), ROWS), width = round_up(parts(columns, across), PANEL);
    for (int64_t row = 0; row < rows; row += height)
        for (int64_t column = 0; column < columns; column += width)
            tasks.push_back({whole.out.part(row, height, column, width), whole.a.part(row, height),
                             whole.b.turned().part(column, width).turned(),
                             whole.addend.part(row, height, column, width)});
}

void run_all(const std::vector<Task>& tasks, bool bfloat16, int threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (size_t index = 0; index < tasks.size(); index++)
        with_pairs(bfloat16, [&](auto pairs) { run<pairs>(tasks[index]); });
}

}  // namespace

// out = a b + addend, each as [1, rows, columns], in the precision of `a`. The addend may be null, or `out` itself.
extern "C" void product(int threads, Tensor* out, Tensor* a, Tensor* b, Tensor* addend) {
    std::vector<Task> tasks;
    cut(tasks, {out->matrix(), a->matrix(), b->matrix(), addend ? addend->matrix() : View{}}, threads);
    run_all(tasks, a->itemsize == 2, threads);
}

// The rows of `a` are in groups of `counts`. Each group is multiplied by its own matrix of `b`; or, with `by_group`,
// it is transposed and multiplied by the same rows of `b`, which gives a matrix of `out`.
extern "C" void grouped_product(int threads, Tensor* out, Tensor* a, Tensor* b, Tensor* counts, int64_t by_group) {
    std::vector<Task> tasks;
    const int64_t groups = counts->sizes[0];
    for (int64_t group = 0, first = 0; group < groups; group++) {
        const int64_t count = reinterpret_cast<int64_t*>(counts->data)[group];
        auto own = [&](Tensor* tensor) { return tensor->matrix().part(first, count); };
        cut(tasks,
            by_group ? Task{out->matrix(group), own(a).turned(), own(b)} : Task{own(out), own(a), b->matrix(group)},
            parts(threads, groups));
        first += count;
    }
    run_all(tasks, a->itemsize == 2, threads);
}
