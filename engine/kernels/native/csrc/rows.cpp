// Ops that fill one row at a time: embedding lookup, row selection, rotary angles and the norm after a block.
#include <cmath>

#include "norm.h"
#include "strips.h"

// The table is a packed matrix, so that tied embeddings and the output layer are one copy.
int lookup(const void *args, int rows) {
    const Lookup &op = *(const Lookup *)args;
    const Matrix &table = op.matrix;
    parallel_rows(rows, [&](int row) {
        const long column = (long)op.ids[row] - op.first_id;
        if (column < 0 || column >= table.width) return;
        const Strip strip(table, column / STRIP_WIDTH);
        const uint32_t *words = strip.words + column % STRIP_WIDTH;
        float *out = row_of(op.out, row), value;
        for (long d = 0; d < table.depth; d++) {
            uint32_t bits = words[(table.is_bf16 ? d / 2 : d) * strip.width];
            if (table.is_bf16) bits = d % 2 ? bits & 0xffff0000u : bits << 16;
            memcpy(&value, &bits, 4);
            out[d] = value * op.scale + (op.accumulate ? out[d] : 0);
        }
    });
    return STATUS_OK;
}

int take_rows(const void *args, int rows) {
    const TakeRows &op = *(const TakeRows *)args;
    for (int row = 0; row < rows; row++) memcpy(row_of(op.out, row), row_of(op.x, op.indices[row]), op.width * 4l);
    return STATUS_OK;
}

int rotary(const void *args, int rows) {
    const Rotary &op = *(const Rotary *)args;
    parallel_rows(rows, [&](int row) {
        float *out = row_of(op.out, row);
        for (int i = 0; i < op.count; i++) {
            const float angle = op.positions[row] * op.frequencies[i];
            out[i] = std::cos(angle) * op.scale;
            out[op.count + i] = std::sin(angle) * op.scale;
        }
    });
    return STATUS_OK;
}

int add_normalised(const void *args, int rows) {
    const AddNormalised &op = *(const AddNormalised *)args;
    parallel_rows(rows, [&](int row) {
        static thread_local Scratch scratch;
        float *normalised = scratch.floats(op.width), *out = row_of(op.out, row);
        normalise(op.norm, row_of(op.x, row), op.width, normalised);
        for (int i = 0; i < op.count; i++) out[i] += normalised[op.first + i];
    });
    return STATUS_OK;
}
