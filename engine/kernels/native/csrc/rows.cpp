// Ops that fill one row at a time: embedding lookup, row selection, rotary angles, gates and norms.
#include <algorithm>
#include <cmath>

#include "codes.h"
#include "epilogue.h"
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
            const float angle = op.positions[row] * op.frequencies[op.is_long && op.is_long[row] ? op.count + i : i];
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

int multiply(const void *args, int rows) {
    const Multiply &op = *(const Multiply *)args;
    parallel_rows(rows, [&](int row) {
        const float *gate = op.gate.data ? row_of(op.gate, row) : nullptr;
        for (int head = 0; head < op.num_heads; head++) {
            float *out = row_of(op.out, row) + head * op.out_head_stride;
            each_vector(row_of(op.x, row) + head * op.x_head_stride, op.width, 0, [&](long i, Vec v) {
                v *= op.factor;
                if (gate) {
                    Vec gates = op.has_one_gate ? splat(*gate) : load_some(gate + i, op.width - i);
                    activate(&gates, 1, 1, op.activation);
                    v *= gates;
                }
                store_some(out + i, op.accumulate ? v + load_some(out + i, op.width - i) : v, op.width - i);
            });
        }
    });
    return STATUS_OK;
}

int sum_squares(const void *args, int rows) {
    const SumSquares &op = *(const SumSquares *)args;
    parallel_rows(rows, [&](int row) {
        for (long head = 0; head < op.num_heads; head++)
            row_of(op.out, row)[head] = sum_of_squares(row_of(op.x, row) + head * op.head_size, op.head_size);
    });
    return STATUS_OK;
}

int normalise_share(const void *args, int rows) {
    const NormaliseShare &op = *(const NormaliseShare *)args;
    parallel_rows(rows, [&](int row) {
        float *x = row_of(op.x, row), total = 0;
        for (int i = 0; i < op.num_columns; i++) total += row_of(op.squares, row)[op.columns[i]];
        const float scale = 1 / std::sqrt(total / op.width + op.norm.epsilon);
        for (int i = 0; i < op.own_width; i++) x[i] = x[i] * scale * op.norm.weight[i];
    });
    return STATUS_OK;
}
