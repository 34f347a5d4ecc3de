// What every op uses: the interface, the threads and scratch memory.
#pragma once
#include <cstdint>
#include <memory>

#pragma GCC visibility push(default)
extern "C" {
#include "abi.h"
}
#pragma GCC visibility pop

int num_threads();
void run_tasks(int num_tasks, void (*task)(const void *context, int index), const void *context);

// Call body(0) to body(num_tasks - 1) on the threads. Consecutive tasks tend to run on the same thread, in order.
template <class Body>
void parallel_for(int num_tasks, const Body &body) {
    run_tasks(num_tasks, [](const void *context, int index) { (*(const Body *)context)(index); }, &body);
}

// Call body(row) for each row, in chunks large enough to be worth handing to a thread.
template <class Body>
void parallel_rows(int rows, const Body &body) {
    constexpr int CHUNK = 8;
    parallel_for((rows + CHUNK - 1) / CHUNK, [&](int chunk) {
        for (int row = chunk * CHUNK; row < rows && row < (chunk + 1) * CHUNK; row++) body(row);
    });
}

inline float *row_of(const Rows &rows, long row) { return rows.data + row * rows.stride; }

// Memory that only grows, so that a step allocates nothing once the largest has been seen. Growing loses the contents.
class Scratch {
    struct alignas(64) Line { float values[16]; };
    std::unique_ptr<Line[]> lines;
    long capacity = 0;

  public:
    float *floats(long count) {
        if (count > capacity) {
            capacity = count * 2;
            lines.reset(new Line[capacity / 16 + 1]);
        }
        return (float *)lines.get();
    }
};
