// What the two ways of multiplying by a quantised matrix have in common.
#pragma once
#include <algorithm>

#include "codes.h"
#include "epilogue.h"
#include "task_split.h"

// A product that waits for memory prefetches the weights this many bytes ahead.
constexpr long FETCH_DISTANCE = 4096;

// A product prepares one matmul's inputs when it is constructed. The threads then share it.
struct Product {
    // Adds the work's rows times its strip to `sums`, a tile each.
    virtual void add(Work work, TileSums *sums) const = 0;
};
