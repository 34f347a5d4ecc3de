// Ops that fill one row at a time: embedding lookup, row selection, rotary angles and the norm after a block.
#include <algorithm>
#include <cmath>

#include "codes.h"
#include "norm.h"

namespace {

// Call put(depth, weight) for each weight in one column of a quantised matrix.
template <class Code, class Put>
void read_quantized_column(const Matrix &matrix, long column, const Put &put) {
    const Quantization &format = matrix.quantization;
    const int v = column % STRIP_WIDTH / LANES, lane = column % LANES;
    const float factor = format.factors ? format.factors[column] : 1;
    Group group(matrix, column / STRIP_WIDTH);
    for (long start = 0; start < matrix.depth; start += format.group_size, group.advance()) {
        Vec scales[1];
        group.load_scales(v, scales);
        const float scale = scales[0][lane], zero = group.zeros(v)[lane];
        const long size = std::min<long>(format.group_size, matrix.depth - start);
        for (long d = 0; d < size; d++) {
            const Words word = Words{} + group.words()[d / Code::PER_WORD * STRIP_WIDTH + column % STRIP_WIDTH];
            put(start + d, (Code::value(word, d % Code::PER_WORD)[0] - zero) * scale * factor);
        }
    }
}

}  // namespace

// The table is a packed matrix, so that tied embeddings and the output layer are one copy.
int lookup(const void *args, int rows) {
    const Lookup &op = *(const Lookup *)args;
    const Matrix &table = op.matrix;
    parallel_rows(rows, [&](int row) {
        const long column = (long)op.ids[row] - op.first_id;
        if (column < 0 || column >= table.width) return;
        float *out = row_of(op.out, row), value;
        const auto put = [&](long d, float weight) { out[d] = weight * op.scale + (op.accumulate ? out[d] : 0); };
        if (table.quantization.code)
            return with_code(table, [&](auto code) { read_quantized_column<decltype(code)>(table, column, put); });
        const Strip strip(table, column / STRIP_WIDTH);
        const uint32_t *words = strip.words + column % STRIP_WIDTH;
        for (long d = 0; d < table.depth; d++) {
            uint32_t bits = words[(table.is_bf16 ? d / 2 : d) * strip.width];
            if (table.is_bf16) bits = d % 2 ? bits & 0xffff0000u : bits << 16;
            memcpy(&value, &bits, 4);
            put(d, value);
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
