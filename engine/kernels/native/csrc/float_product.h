// Quantised weights times float inputs. This serves float32 pools, e4m3 codes and groups of unusual sizes.
//
// A panel is up to PANEL_DEPTH depths of one group of one strip, less their zeros but not yet scaled. It is expanded
// into the L1 cache in the layout of a 16- or 32-bit strip, and every tile of the task is multiplied by it. The panels'
// sums are scaled and added in order of depth, so the bits do not depend on the shape of the tile.
#pragma once
#include "inputs.h"
#include "product.h"

constexpr int PANEL_BYTES = 16 << 10;

template <class Format>
constexpr int PANEL_DEPTH = PANEL_BYTES / (4 * STRIP_WIDTH) * Format::PER_WORD;

// `Format` is Fp32, or Bf16Dot for e4m3 codes.
template <class Code, class Format>
void expand_panel(Group group, long first_depth, long depth, Vec *panel) {
    constexpr int PARTS = Code::PER_WORD / Format::PER_WORD;
    const uint32_t *words = group.words() + first_depth / Code::PER_WORD * STRIP_WIDTH;
    Vec zeros[STRIP_VECTORS];
    UNROLL for (int v = 0; v < STRIP_VECTORS; v++) zeros[v] = to_floats(group.zeros(v));
    for (long d = 0; d < depth; d += Code::PER_WORD, words += STRIP_WIDTH, panel += PARTS * STRIP_VECTORS)
        UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
            const Words codes = (Words)load(words + v * LANES);
            if (v * LANES % 16 == 0) prefetch((const char *)(words + v * LANES) + FETCH_DISTANCE);
            const auto at = [&](int part) -> Vec & { return panel[part * STRIP_VECTORS + v]; };
            if constexpr (Format::PER_WORD == 2) {
                UNROLL for (int nth = 0; nth < 2; nth++) at(nth) = Code::pair(codes, nth);
            } else if constexpr (std::is_same_v<Code, E4m3Code>) {
                UNROLL for (int nth = 0; nth < 2; nth++) Code::two_values(codes, nth, at(2 * nth), at(2 * nth + 1));
            } else {
                UNROLL for (int nth = 0; nth < PARTS; nth++) at(nth) = Code::value(codes, nth) - zeros[v];
            }
        }
}

template <class Format, int Count>
__attribute__((noinline)) void add_panel(Rows x, const Vec *panel, long depth, const Vec *scales, Vec *sums) {
    constexpr int VECTORS = tile_vectors(Count);
    NO_UNROLL for (int first = 0; first < STRIP_VECTORS; first += VECTORS) {
        const uint32_t *columns[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) columns[v] = (const uint32_t *)(panel + first + v);
        Tile<Format, Count, VECTORS> tile;
        tile.accumulate(x.data, x.stride, columns, STRIP_WIDTH, depth, fetch_nothing);
        UNROLL for (int row = 0; row < Count; row++)
            UNROLL for (int v = 0; v < VECTORS; v++) {
                Vec &sum = sums[row * STRIP_VECTORS + first + v];
                sum = multiply_add(tile.sums[row][v], scales[first + v], sum);
            }
    }
}

template <class Format>
class FloatProduct : public Product {
    const Matrix &matrix;
    const RowTiles tiles;
    const Rows x;
    void (*const expand)(Group, long, long, Vec *);

  public:
    template <class Code>
    FloatProduct(const Linear &op, Selection rows, Code)
        : matrix(op.matrix), tiles{rows.count}, x(prepare_inputs(op, rows, Format::PER_STEP == 2)),
          expand(expand_panel<Code, Format>) {}

    void add(Work work, TileSums *sums) const override {
        const long group_size = matrix.quantization.group_size;
        Vec panel[PANEL_BYTES / sizeof(Vec)], scales[STRIP_VECTORS];
        Group group(matrix, work.strip);
        for (long start = 0; start < matrix.depth; start += group_size, group.advance()) {
            const long size = std::min(group_size, matrix.depth - start);
            for (long line = 0; line < matrix.quantization.header_bytes; line += 64)
                prefetch(group.start + line + FETCH_DISTANCE);
            group.load_scales(0, scales);
            for (long first = 0; first < size; first += PANEL_DEPTH<Format>) {
                const long depth = std::min<long>(PANEL_DEPTH<Format>, size - first);
                expand(group, first, depth, panel);
                add_tiles(work, start + first, panel, depth, scales, sums);
            }
        }
    }

  private:
    void add_tiles(Work work, long first_depth, const Vec *panel, long depth, const Vec *scales, TileSums *sums) const {
        for (int tile = work.first_tile; tile < work.end_tile; tile++, sums++) {
            const Rows inputs = {row_of(x, tiles.first_row(tile)) + first_depth / Format::PER_STEP, x.stride};
            const auto add_tile = [&](auto count) { add_panel<Format, count>(inputs, panel, depth, scales, *sums); };
            with_rows(tiles.size(tile), add_tile);
        }
    }
};
